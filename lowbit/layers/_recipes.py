"""Training recipes as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Union

from lowbit._arguments import as_int, kind_of
from lowbit.formats import E2M1, E4M3, E5M2
from lowbit.layers._rotation import SIZES
from lowbit.quantization import _plan
from lowbit.quantization._scheme import NAMED_SCHEMES, Scheme, SchemeLike, as_scheme
from lowbit.rounding import _checks

_VERSION = "lowbit.Recipe/1"


@dataclass(frozen=True)
class Quantizer:
    """How one operand of a product is quantized: the arguments of `quantize`, as data.

    Stochastic rounding is unbiased only with ``scale_rule="ceil"``, since other scales may clip.

    >>> Quantizer("mxfp4", "stochastic", "ceil")
    Quantizer('mxfp4', rounding='stochastic', scale_rule='ceil')
    """

    __module__ = "lowbit"  # Pickles name it.

    scheme: Scheme
    rounding: str
    scale_rule: str | None

    def __init__(
        self, scheme: SchemeLike, rounding: str = "nearest", scale_rule: str | None = None
    ) -> None:
        scheme = as_scheme(scheme)
        _checks.mode(rounding, True)
        _plan.rule_of(scheme, scale_rule)
        object.__setattr__(self, "scheme", scheme)
        object.__setattr__(self, "rounding", rounding)
        object.__setattr__(self, "scale_rule", scale_rule)

    def __repr__(self) -> str:
        scheme = self.scheme.name if self.scheme == NAMED_SCHEMES.get(self.scheme.name) else None
        return (
            f"Quantizer({scheme or self.scheme!r}, rounding={self.rounding!r}, "
            f"scale_rule={self.scale_rule!r})"
        )

    def __reduce__(self) -> tuple[type[Quantizer], tuple[object, ...]]:
        return Quantizer, (self.scheme, self.rounding, self.scale_rule)


QuantizerLike = Union[Quantizer, SchemeLike, None]
"""A `Quantizer`, a scheme to round to nearest in, or None to stay wide."""


@dataclass(frozen=True)
class Recipe:
    """How `linear` quantizes the operands of its three products.

    They are ``Y = input(X) @ weight(W).T``, ``dX = gradient(G) @ weight(W)`` and
    ``dW = gradient(G).T @ input(X)``. Blocks run along the axis that each sums over.

    Args:
        input: A `Quantizer`, a scheme to round to nearest in, or None to stay wide.
        weight: Likewise.
        gradient: Likewise.
        hadamard: 0, or a power of two from 2 to 1024. Both operands of dW are first rotated, in
            groups of that many tokens, by a Hadamard matrix with random signs.
        dx_weight: For W in dX, if that is not to be the `"same"` as `weight`.
        dw_input: For X in dW, if that is not to be the `"same"` as `input`.
        dw_gradient: For G in dW, if that is not to be the `"same"` as `gradient`.

    >>> forward_only = Recipe("nvfp4", "nvfp4", dx_weight=None, dw_input=None)
    >>> forward_only.input
    Quantizer('nvfp4', rounding='nearest', scale_rule=None)
    """

    __module__ = "lowbit"  # Pickles name it.

    input: Quantizer | None
    weight: Quantizer | None
    gradient: Quantizer | None
    hadamard: int
    dx_weight: Quantizer | str | None
    dw_input: Quantizer | str | None
    dw_gradient: Quantizer | str | None

    def __init__(
        self,
        input: QuantizerLike = None,
        weight: QuantizerLike = None,
        gradient: QuantizerLike = None,
        hadamard: int = 0,
        *,
        dx_weight: QuantizerLike = "same",
        dw_input: QuantizerLike = "same",
        dw_gradient: QuantizerLike = "same",
    ) -> None:
        object.__setattr__(self, "input", _quantizer("input", input))
        object.__setattr__(self, "weight", _quantizer("weight", weight))
        object.__setattr__(self, "gradient", _quantizer("gradient", gradient))
        object.__setattr__(self, "hadamard", _group_size(hadamard))
        object.__setattr__(self, "dx_weight", _override("dx_weight", dx_weight))
        object.__setattr__(self, "dw_input", _override("dw_input", dw_input))
        object.__setattr__(self, "dw_gradient", _override("dw_gradient", dw_gradient))

    def __getstate__(self) -> dict[str, object]:
        return {"version": _VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _VERSION:
            raise ValueError(f"this is no {_VERSION}: the file is damaged, or needs a newer lowbit")
        Recipe.__init__(self, **{name: state[name] for name in state if name != "version"})


RecipeLike = Union[Recipe, str]
"""A `Recipe`, or its name."""

# doctest passes over a class that names another module.
__test__ = {"Quantizer": Quantizer, "Recipe": Recipe}


def _quantizer(argument: str, given: QuantizerLike) -> Quantizer | None:
    if given is None or isinstance(given, Quantizer):
        return given
    if not isinstance(given, (Scheme, str)):
        raise TypeError(
            f"{argument} must be a Quantizer, a Scheme, a scheme's name or None, got "
            f"{kind_of(given)}"
        )
    if isinstance(given, str) and given.lower() not in NAMED_SCHEMES:
        raise ValueError(
            f"{argument} is the unknown scheme {given!r}: use a Quantizer, a Scheme, None or "
            f"{', '.join(NAMED_SCHEMES)}"
        )
    return Quantizer(given)


def _override(argument: str, given: QuantizerLike) -> Quantizer | str | None:
    return given if isinstance(given, str) and given == "same" else _quantizer(argument, given)


def _group_size(hadamard: int) -> int:
    size = as_int("hadamard", hadamard)
    if size != 0 and size not in SIZES:
        raise ValueError(
            f"hadamard must be 0, for no rotation, or a power of two from 2 to {SIZES[-1]}, got "
            f"{size}"
        )
    return size


def _unbiased(scheme: SchemeLike) -> Quantizer:
    return Quantizer(scheme, "stochastic", "ceil")


def _mx(scheme: str, hadamard: int) -> Recipe:
    nearest = Quantizer(scheme, "nearest", "ceil")
    return Recipe(nearest, nearest, _unbiased(scheme), hadamard)


NAMED_RECIPES = {
    "fp8": Recipe("fp8", "fp8", _unbiased(Scheme(E5M2))),
    "fp8_row": Recipe("fp8_row", "fp8_row", _unbiased("fp8_row")),
    "fp8_block": Recipe(Scheme(E4M3, 128), "fp8_block", _unbiased(Scheme(E4M3, 128))),
    "mxfp8": _mx("mxfp8", 0),
    "mxfp4": _mx("mxfp4", 32),
    "nvfp4": Recipe("nvfp4", Scheme(E2M1, (16, 16), E4M3, True), _unbiased("nvfp4"), 16),
}


def as_recipe(recipe: RecipeLike) -> Recipe:
    """The `Recipe` that a name stands for, in any letter case.

    The names are ``"fp8"``, ``"fp8_row"``, ``"fp8_block"``, ``"mxfp8"``, ``"mxfp4"`` and
    ``"nvfp4"``. Each rounds inputs and weights to nearest, and gradients without bias.

    >>> as_recipe("nvfp4").gradient
    Quantizer('nvfp4', rounding='stochastic', scale_rule='ceil')
    >>> import dataclasses
    >>> dataclasses.replace(as_recipe("nvfp4"), hadamard=64).hadamard
    64
    """
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a Recipe or a name such as 'mxfp8', got {kind_of(recipe)}")
    if recipe.lower() not in NAMED_RECIPES:
        names = ", ".join(NAMED_RECIPES)
        raise ValueError(f"recipe is the unknown {recipe!r}: use a Recipe or {names}")
    return NAMED_RECIPES[recipe.lower()]
