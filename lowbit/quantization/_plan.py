"""One quantization or dequantization as plain data, and the shapes of the arrays that it meets.

Under vmap the first axes of an array count examples, each with a random stream, a whole-array scale
and a global scale of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES, ROUNDINGS, Conversion, code_dtype
from lowbit._op import Result
from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.formats import E8M0
from lowbit.quantization._scheme import Scheme, from_spec
from lowbit.rounding._fields import bytes_for

RULES = ("default", "ceil", "mse")


class Quantization(NamedTuple):
    """`dtype` names the floats that are read or written. `rule`, of `RULES`, picks the scales."""

    scheme: Scheme
    dtype: str
    rounding: str = "nearest"
    rule: str = "default"

    def reads_stream(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def global_divisor(self) -> float:
        """The peak over this is the global scale. A search needs room above the default scales."""
        return self.scheme.element.max * self.scheme.scale.max / (2 if self.rule == "mse" else 1)

    @property
    def needs_whole(self) -> bool:
        """Whether a piece would need more of the whole array than its peak."""
        return self.rule == "mse" and self.scheme.block is None

    @property
    def elements(self) -> Conversion:
        """From quotients to codes."""
        fmt = self.scheme.element
        return Conversion("encode", fmt, "float32", code_dtype(fmt), self.rounding, True)

    @property
    def scales(self) -> Conversion:
        """From the scales that fit best to their codes, where they have codes and a mantissa."""
        fmt = E8M0 if self.scheme._has_float32_scales else self.scheme.scale
        rounding = "up" if self.rule == "ceil" else "nearest"
        return Conversion("encode", fmt, "float32", code_dtype(fmt), rounding)

    def to_text(self) -> str:
        """The form that torch's operators take, and so that saved programs hold."""
        return " ".join([self.scheme._spec, self.dtype, self.rounding, self.rule])

    @staticmethod
    def from_text(text: str) -> Quantization:
        fields = text.split(" ")
        if len(fields) == 4 and fields[1] in FLOAT_DTYPES and fields[2] in ROUNDINGS:
            plan = Quantization(from_spec(fields[0]), fields[1], fields[2], fields[3])
            if plan.rule in RULES and plan.to_text() == text:
                return plan
        raise ValueError(f"{text!r} describes no quantization")


def rule_of(scheme: Scheme, scale_rule: object) -> str:
    """The plan's name for a caller's `scale_rule`."""
    if scale_rule is None:
        return "default"
    if not isinstance(scale_rule, str) or scale_rule not in ("floor", *RULES[1:]):
        raise ValueError(f"scale_rule must be 'floor', 'ceil', 'mse' or None, got {scale_rule!r}")
    if scale_rule == "floor" and not scheme._has_power_of_two_scales:
        raise ValueError(
            f"scale_rule='floor' is for E8M0 scales, as in the MX schemes, and {scheme.name} has "
            f"{scheme.scale.name} ones: leave it out"
        )
    return "default" if scale_rule == "floor" else str(scale_rule)


def for_rank(scheme: Scheme, ndim: int) -> Scheme:
    """The scheme as it applies to `ndim` axes: a vector is one row, under vmap too."""
    if ndim > 1 or scheme.block is None or scheme.block[0] == 1:
        return scheme
    return scheme._with_block((1, scheme.block[1]))


def least_rank(scheme: Scheme) -> int:
    """How many of the last axes can't count examples."""
    if scheme.block is None:
        return 1 if scheme.element.bits < 8 else 0
    return 1 if scheme.block[0] == 1 else 2


def codes_shape(scheme: Scheme, shape: Sequence[int]) -> Shape:
    bits = scheme.element.bits
    return tuple(shape) if bits >= 8 else (*shape[:-1], bytes_for(shape[-1], bits))


def scales_shape(scheme: Scheme, shape: Sequence[int], examples: int = 0) -> Shape:
    if scheme.block is None:
        return tuple(shape[:examples])
    rows, columns = scheme.block
    down = [blocks_in(size, rows) for size in shape[-2:-1]]
    return (*shape[:-2], *down, blocks_in(shape[-1], columns))


def blocks_in(size: int, side: int | None) -> int:
    return 1 if side is None else (size + side - 1) // side


def part_types(scheme: Scheme, shape: Sequence[int], examples: int) -> list[Result]:
    """The shapes and dtypes of the codes, the stored scales and any global scale."""
    parts = [
        (codes_shape(scheme, shape), code_dtype(scheme.element)),
        (scales_shape(scheme, shape, examples), scheme._scale_dtype),
    ]
    return [*parts, (tuple(shape[:examples]), "float32")] if scheme.global_scale else parts


def examples_in(scheme: Scheme, parts: Sequence[Array]) -> int:
    """How many axes count examples, where that matters to the value of `parts`."""
    return parts[-1].ndim if scheme.block is None or scheme.global_scale else 0


def check_rank(scheme: Scheme, argument: str, ndim: int) -> None:
    if ndim < least_rank(scheme):
        raise ValueError(
            f"{argument} must have {'a last axis' if ndim == 0 else 'two axes'} for {scheme.name}, "
            f"got {ndim}: reshape it"
        )


def check_parts(
    backend: Backend, scheme: Scheme, parts: Sequence[Array], shape: Sequence[int]
) -> None:
    """Checks all that dequantizing trusts."""
    if len(parts) != 2 + scheme.global_scale:
        needs = "needs a global_scale" if scheme.global_scale else "has no global_scale"
        raise ValueError(f"the scheme {scheme.name} {needs}, got {'none' if len(parts) < 3 else 1}")
    names = ("codes", "scales", "global_scale")
    for name, part in zip(names, parts):
        if not backend.owns(part):
            raise TypeError(
                f"{name} must be a {backend.name} array, as the codes are, got {kind_of(part)}"
            )
    check_rank(scheme, "codes", len(shape))
    examples = examples_in(scheme, parts)
    if examples > len(shape) - least_rank(scheme) or parts[-1].shape[:examples] != shape[:examples]:
        examples = 0
    for name, part, (size, dtype) in zip(names, parts, part_types(scheme, shape, examples)):
        if backend.dtype_name(part) != dtype:
            raise TypeError(
                f"{name} must be {dtype} for {scheme.name}, got {backend.dtype_name(part)}: pass "
                "the stored form, as `codes`, `stored_scales` and `global_scale` hold it"
            )
        if tuple(part.shape) != size:
            raise ValueError(
                f"{name} must have shape {size} for {scheme.name} of shape {tuple(shape)}, got "
                f"{tuple(part.shape)}"
            )
