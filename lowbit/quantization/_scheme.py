"""Quantization schemes as data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Union

from lowbit._arguments import as_bool, is_int, kind_of
from lowbit._conversion import code_dtype
from lowbit.formats import (
    _BY_DTYPE,
    E2M1,
    E2M3,
    E4M3,
    E8M0,
    Format,
    FormatLike,
    _as_format,
    _from_spec,
)

FP32 = _BY_DTYPE["float32"]
_NAMED_FORMATS = {fmt._spec: fmt for fmt in _BY_DTYPE.values()}


@dataclass(frozen=True, repr=False)
class Scheme:
    """How an array is cut into blocks that share a scale. Two are equal if they store the same.

    Args:
        element: The format of the elements: a signed one of up to 16 bits.
        block: The shape of a block: a length along the last axis, or ``(rows, columns)`` along the
            last two. None in a shape is the whole axis, and None alone is the whole array.
        scale: The format of the scales: float32, `E8M0` for powers of two as in MX, or another
            format that has a NaN.
        global_scale: Whether one more float32 scale brings the scales into their format's range,
            as in NVFP4.
        name: What to call it in messages.

    >>> Scheme("e2m1", 32, "e8m0") == as_scheme("mxfp4")
    True
    >>> Scheme("e5m2", (None, 1))  # A scale for each column.
    Scheme('e5m2', block=(None, 1), scale='fp32')
    """

    __module__ = "lowbit"  # Pickles name it.

    element: Format
    block: tuple[int | None, int | None] | None
    scale: Format
    global_scale: bool
    name: str = field(compare=False)
    _spec: str = field(compare=False)

    def __init__(
        self,
        element: FormatLike,
        block: int | Sequence[int | None] | None = None,
        scale: FormatLike = "float32",
        global_scale: bool = False,
        name: str = "",
    ) -> None:
        element, block, scale = _element(element), _block(block), _scale(scale)
        global_scale = as_bool("global_scale", global_scale)
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {kind_of(name)}")
        if global_scale and (block is None or scale.max > 2.0**32):
            raise ValueError(
                f"global_scale needs blocks with scales of a narrow range, such as e4m3, got "
                f"block={block} and scale={scale.name}: leave it out"
            )
        sides = "all" if block is None else "x".join([str(side or "all") for side in block])
        spec = f"{element._spec}/{sides}/{scale._spec}{'/global' if global_scale else ''}"
        object.__setattr__(self, "element", element)
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "global_scale", global_scale)
        object.__setattr__(self, "name", str(name) or f"{element.name}/{sides}/{scale.name}")
        object.__setattr__(self, "_spec", spec)

    def __repr__(self) -> str:
        def shown(fmt: Format) -> str:
            return repr(_NAMED_FORMATS[fmt._spec].name if fmt._spec in _NAMED_FORMATS else fmt)

        rest = ", global_scale=True" if self.global_scale else ""
        return f"Scheme({shown(self.element)}, block={self.block}, scale={shown(self.scale)}{rest})"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[type[Scheme], tuple[object, ...]]:
        return Scheme, (self.element, self.block, self.scale, self.global_scale, self.name)

    def _with_block(self, block: Sequence[int | None]) -> Scheme:
        return Scheme(self.element, block, self.scale, self.global_scale)

    @property
    def _has_float32_scales(self) -> bool:
        return self.scale.bits == 32

    @property
    def _has_power_of_two_scales(self) -> bool:
        return self.scale.mantissa_bits == 0

    @property
    def _needs_peak(self) -> bool:
        """Whether some scale depends on the largest magnitude of the whole array."""
        return self.block is None or self.global_scale

    @property
    def _scale_dtype(self) -> str:
        return "float32" if self._has_float32_scales else code_dtype(self.scale)


SchemeLike = Union[Scheme, str]
"""A `Scheme`, or its name."""


def _element(element: FormatLike) -> Format:
    fmt = _as_format(element, "element")
    if fmt.bits > 16 or not fmt._sign_bits or fmt.max > 2.0**64 or fmt.min_subnormal < 2.0**-64:
        raise ValueError(
            f"element must be a signed format of at most 16 bits with values from 2**-64 to 2**64, "
            f"got {fmt.name}: use round_to for a format that needs no scale"
        )
    return fmt


def _scale(scale: FormatLike) -> Format:
    fmt = _as_format(scale, "scale")
    ordinary = fmt._is_narrow and fmt.has_nan and fmt.mantissa_bits > 0
    if not (ordinary or fmt._spec in (FP32._spec, E8M0._spec)):
        raise ValueError(
            f"scale must be float32, e8m0, or a format of at most 16 bits with a mantissa and a "
            f"NaN (which marks a block that is not finite), got {fmt.name}"
        )
    return fmt


def _block(block: int | Sequence[int | None] | None) -> tuple[int | None, int | None] | None:
    if block is None:
        return None
    sides: list[Any] = list(block) if isinstance(block, (tuple, list)) else [block]
    if not all(side is None or is_int(side) for side in sides):
        raise TypeError(f"block must be an int, a tuple of ints and Nones, or None, got {block!r}")
    if not sides or any(side is not None and not 0 < side < 2**62 for side in sides):
        raise ValueError(f"block must hold positive sizes, or None for a whole axis, got {block!r}")
    if any(side != 1 for side in sides[:-2]):
        raise ValueError(f"block can span the last two axes only, got {block!r}: reshape the array")
    rows, columns = [None if side is None else int(side) for side in [1, *sides][-2:]]
    return rows, columns


NAMED_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(E4M3, None, name="fp8"),
        Scheme(E4M3, (1, None), name="fp8_row"),
        Scheme(E4M3, (128, 128), name="fp8_block"),
        Scheme(E4M3, 32, E8M0, name="mxfp8"),
        Scheme(E2M3, 32, E8M0, name="mxfp6"),
        Scheme(E2M1, 32, E8M0, name="mxfp4"),
        Scheme(E2M1, 16, E4M3, global_scale=True, name="nvfp4"),
    )
}
_BY_SPEC = {scheme._spec: scheme for scheme in NAMED_SCHEMES.values()}


def as_scheme(scheme: SchemeLike) -> Scheme:
    """The `Scheme` that a name stands for, in any letter case.

    >>> as_scheme("NVFP4")
    Scheme('e2m1', block=(1, 16), scale='e4m3', global_scale=True)
    """
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str):
        raise TypeError(f"scheme must be a Scheme or a name such as 'mxfp4', got {kind_of(scheme)}")
    if scheme.lower() not in NAMED_SCHEMES:
        names = ", ".join(NAMED_SCHEMES)
        raise ValueError(f"scheme is the unknown {scheme!r}: use a Scheme or {names}")
    return NAMED_SCHEMES[scheme.lower()]


def named(scheme: Scheme) -> Scheme:
    """The named scheme that stores the same, if there is one."""
    return _BY_SPEC.get(scheme._spec, scheme)


def from_spec(spec: str) -> Scheme:
    """The inverse of `Scheme._spec`, which saved tensors and saved programs hold."""
    if spec in _BY_SPEC:
        return _BY_SPEC[spec]
    try:
        element, sides, scale, *rest = spec.split("/")
        block = [None if side == "all" else int(side) for side in sides.split("x")]
        scheme = Scheme(
            _NAMED_FORMATS.get(element) or _from_spec(element),
            None if sides == "all" else block,
            _NAMED_FORMATS.get(scale) or _from_spec(scale),
            bool(rest),
        )
    except ValueError as error:
        raise ValueError(f"{spec!r} describes no scheme that this lowbit knows") from error
    if scheme._spec != spec:
        raise ValueError(f"{spec!r} describes no scheme that this lowbit knows")
    return scheme
