"""Floats that a stabilized function makes from integers and Python numbers.

No STensor takes part in ``0.5 ** torch.arange(300)``, so torch gives plain floats, half of them 0.
`from_integers` repeats the call with the integers as an STensor. ``torch.full((2,), 1e-60)`` has no
tensor at all: `from_literals` makes it in float64, which holds any Python float.
"""

# ruff: noqa: C419  # torch.compile traces these functions, and lists more surely than generators.
from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from lowbit.stable._api import stacked
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs
from lowbit.torch_backend._stable._conversions import lifted
from lowbit.torch_backend._stable._storage import PRECISION, Stored, is_float, working

Function = Callable[..., Any]

LITERALS = "tensor as_tensor asarray new_tensor full scalar_tensor linspace arange range normal"
SPARSE = [f"sparse_{layout}_tensor" for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]
# What they make depends on no integer's value, or takes it for a size.
_NOT_ARITHMETIC = str.split(
    "rand empty zeros ones eye window freq bernoulli poisson logspace "
    "dequantize from_ sparse_ bincount"
)
_VALUES = ("input", "other", "exponent", "min", "max")


@_internals.mark_constant
def computes(func: object) -> bool:
    """Whether it is a function of torch's own that takes its integer tensors for numbers."""
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None) or "torch"
    is_foreign = module.startswith(_internals.OPERATORS_PACKAGE) and not module.endswith(".aten")
    return not (is_foreign or name in LITERALS.split() or any(w in name for w in _NOT_ARITHMETIC))


def from_integers(func: Function, args: Args, kwargs: Kwargs, like: Tensor) -> Any:
    """`like` is what the call gave on plain tensors."""
    precision = PRECISION[like.dtype]
    condition = {torch.where: 0, Tensor.where: 1}.get(func)

    def exact(x: Any) -> Any:
        if isinstance(x, Tensor):
            return lifted(x.to(working(precision))).to(precision)
        if condition is not None:
            return lifted(torch.ones((), dtype=like.dtype, device=like.device)) * x
        return x

    operands = [x if place == condition else exact(x) for place, x in enumerate(args)]
    options = {name: exact(x) if name in _VALUES else x for name, x in kwargs.items()}
    return func(*operands, **options)


def _is_extreme(x: object, dtype: torch.dtype) -> bool:
    if isinstance(x, (np.ndarray, np.generic)):
        return True
    limit = 1e4 if PRECISION[dtype] is torch.float16 else 1e30
    parts = [x.real, x.imag] if isinstance(x, complex) else [x]
    return any(
        [isinstance(y, (int, float)) and y != 0 and not 1 / limit < abs(y) < limit for y in parts]
    )


def may_not_fit(target: object, values: Args) -> bool:
    """Whether `target` is plain, and one of the Python floats written to it is extreme."""
    if not is_float(target) or isinstance(target, Stored):
        return False
    return any([isinstance(x, (float, complex)) and _is_extreme(x, target.dtype) for x in values])


def _dtype_of(leaves: list[Any]) -> torch.dtype | None:
    """That which torch would choose, if it is one that may be too narrow."""
    kinds = [type(x) for x in leaves if type(x) is not bool]
    if any([isinstance(x, (np.ndarray, np.generic)) for x in leaves]):
        return None
    if complex in kinds:
        return torch.complex128 if torch.get_default_dtype() is torch.float64 else torch.complex64
    return torch.get_default_dtype() if float in kinds else None


def from_literals(func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """None if torch's own result loses nothing."""
    base, given = (args[0], args[1:]) if func is Tensor.new_tensor else (None, args)
    leaves = _internals.tree_leaves((given, kwargs))
    dtype = kwargs.get("dtype") or (_dtype_of(leaves) if base is None else base.dtype)
    if given and isinstance(given[0], (list, tuple)) and func is not torch.full:
        floats = [x for x in _internals.tree_leaves(given[0]) if is_float(x)]
        if floats and (dtype is None or dtype in PRECISION):
            scalars = _internals.tree_map(lambda x: x.reshape(()) if is_float(x) else x, given[0])
            found = stacked(scalars).detach()
            return found.to(kwargs.get("device"), kwargs.get("dtype") or found.dtype)
    if dtype not in PRECISION or PRECISION[dtype] is torch.float64:
        return None
    if any([is_float(x) for x in leaves]) or not any([_is_extreme(x, dtype) for x in leaves]):
        return None
    wide, device = _in_float64(dtype, kwargs.get("device") or getattr(base, "device", None))
    return lifted(func(*args, **{**kwargs, **wide}).detach()).to(dtype).to(device)


def _in_float64(dtype: torch.dtype, device: Any) -> tuple[Kwargs, Any]:
    """A factory's keywords for floats of any size, and where to move them, as MPS has none."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    device = torch.empty(0).device if device is None else device
    if str(device).startswith("mps"):
        return {"dtype": wide, "device": "cpu"}, device
    return {"dtype": wide}, None


def with_exact_values(func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """A sparse tensor, which then refuses values that it cannot hold. They follow its indices."""
    place = 1 if func is torch.sparse_coo_tensor else 2
    given = args[place] if len(args) > place else kwargs.get("values")
    if isinstance(given, Tensor) or given is None:
        return None
    values = from_literals(torch.tensor, (given,), {"dtype": kwargs.get("dtype")})
    if values is None:
        return None
    if len(args) > place:
        return func(*args[:place], values, *args[place + 1 :], **kwargs)
    return func(*args, **{**kwargs, "values": values})


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    """With the arguments of `torch.logspace`, whose dtype is a float one."""
    wide, device = _in_float64(options["dtype"], options.get("device"))
    powers = torch.linspace(start, end, steps, **{**options, **wide, "requires_grad": False})
    return (base ** lifted(powers)).to(options["dtype"]).to(device)
