"""Writes, compiles and launches a kernel from a Python function, its *body*.

In ``launch(body, 8, 4, plan, (x, 100))`` the body is called once, as ``body(writer, plan, (a0,
a1))``. Tensors and numbers, in tuples too, have become arguments of the kernel. All else is fixed
in its source, so a call that differs there, or in a dtype, gets a kernel of its own.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import linecache
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Callable, Generic, TypeVar

import torch
from torch import Tensor

from lowbit.torch_backend._triton._writer import DType, Value, Writer

Body = Callable[..., None]
_T = TypeVar("_T")

OPTIONS = {
    "enable_fp_fusion": False,  # A product and a sum are rounded apart, as in the core.
    "sanitize_overflow": False,  # The generator's sums wrap, which TRITON_DEBUG would stop at.
}


class Failure(Exception):
    """Triton could not run a kernel, as on a GPU that is too old, or with no C compiler."""


_failed: set[Hashable] = set()  # Kernels, each with its device, that are not tried again.


class Int64(int):
    """An argument such as a key, of which no value gets a kernel of its own."""


@dataclass(frozen=True)
class Fixed(Generic[_T]):
    """Keeps numbers in the source."""

    value: _T


class _Nonzero(Value):
    """A float argument. Zeros are fixed in the source, so that a body may ask ``if number``."""

    def __bool__(self) -> bool:
        return True


class _Slot(enum.Enum):
    """Stands for a number that is an argument. A tensor's dtype stands for it."""

    INT, INT64, FLOAT = range(3)
    __hash__ = object.__hash__  # Far faster than an enum's own.


def launch(body: Body, programs: int, warps: int, *arguments: object) -> None:
    given: list[Any] = []
    form = _form(arguments, given)
    device = next(each.device for each in given if isinstance(each, Tensor))
    if _failed and (body, form, device) in _failed:
        raise Failure
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel(body, form)[(programs,)](*given, num_warps=warps, **OPTIONS)
    except Exception as error:
        _failed.add((body, form, device))
        if len(_failed) == 1:
            warnings.warn(
                f"Triton could not run {_name(body)} on {device} ({type(error).__name__}: "
                f"{error}). Calls whose kernel fails take the slower portable path, which rounds "
                "the same way",
                RuntimeWarning,
                stacklevel=2,
            )
        raise Failure from error


def _form(items: tuple[Any, ...], given: list[Any]) -> tuple[Hashable, ...]:
    """`items` with a stand-in for each argument, which is added to `given`."""
    form: list[Hashable] = []
    for x in items:
        kind = type(x)
        if kind in _SLOTS and (x or kind is not float):
            given.append(int(x) if kind is Int64 else x)
            form.append(_SLOTS[kind])
        elif issubclass(kind, tuple):
            form.append(_form(x, given) if x else x)
        elif issubclass(kind, Tensor):
            given.append(x.view(_INTEGERS[x.itemsize]))
            form.append(x.dtype)
        else:
            form.append(x)
    return tuple.__new__(type(items), form)


_SLOTS = {int: _Slot.INT, Int64: _Slot.INT64, float: _Slot.FLOAT}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=1024)
def kernel(body: Body, form: tuple[Hashable, ...]) -> Any:
    text = source(body, form)
    name = f"lowbit_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    path = f"{name}.py"  # Triton reads the source through `inspect`, which asks this cache.
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    module: dict[str, Any] = {"__name__": name}
    exec(compile(text, path, "exec"), module)
    return module[_name(body)]


def _name(body: Body) -> str:
    """The kernel's, which profilers show."""
    return f"lowbit_{body.__name__.strip('_')}"


def source(body: Body, form: tuple[Hashable, ...]) -> str:
    import triton

    writer = Writer(targets_ptx=not (torch.version.hip or triton.knobs.runtime.interpret))
    parameters: list[str] = []
    unspecialized: list[str] = []

    def variables(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple.__new__(type(x), map(variables, x))
        if not isinstance(x, (_Slot, torch.dtype)):
            return x
        name = f"a{len(parameters)}"
        parameters.append(f"{name}: tl.int64" if x is _Slot.INT64 else name)
        if x is _Slot.INT64:
            unspecialized.append(name)
        if isinstance(x, torch.dtype):
            return Value(writer, name, (), DType(str(x).removeprefix("torch.")))
        return (_Nonzero if x is _Slot.FLOAT else Value)(writer, name, (), None)

    body(writer, *variables(form))
    head = (
        "import triton\nimport triton.language as tl\n\n\n"
        f"@triton.jit(do_not_specialize={unspecialized})\n"
        f"def {_name(body)}({', '.join(parameters)}):"
    )
    return "\n    ".join([head, *writer.lines]) + "\n"
