"""A backend whose arrays are the variables of a Triton kernel that is being written.

The arithmetic is not written a second time. The portable path's runs once, on values that note each
operation down, with the format's constants folded in. ``xp.clip(x >> 7, min=1)`` adds the lines::

    v8 = (v7) >> (7)
    v9 = tl.maximum(v8, 1, propagate_nan=tl.PropagateNan.ALL)

Every axis is a power of two long, as Triton asks. Floats of 16 bits or fewer are held as integers.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple, NoReturn, Union

import numpy as np

from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.rounding._recode import integer_like

Operand = Union[Array, int, float]
_Method = Callable[["Value", Operand], "Value"]


class DType(NamedTuple):
    name: str

    @property
    def itemsize(self) -> int:
        return np.dtype(integer_like(self.name)).itemsize

    def __str__(self) -> str:
        is_native = self.name in ("float32", "float64") or "int" in self.name
        return f"tl.{self.name if is_native else integer_like(self.name)}"


def _method(symbol: str, reflected: bool = False) -> _Method:
    def method(self: Value, other: Operand) -> Value:
        left, right = (other, self) if reflected else (self, other)
        return self.writer.combined(f"({left}) {symbol} ({right})", self, other)

    return method


def _methods(symbol: str) -> tuple[_Method, _Method]:
    return _method(symbol), _method(symbol, reflected=True)


class Value:
    """A variable of the kernel. Its `dtype` is known where a load or a conversion has named it."""

    def __init__(self, writer: Writer, name: str, shape: Shape, dtype: DType | None) -> None:
        self.writer, self.name, self.dtype = writer, name, dtype
        self.shape, self.ndim = shape, len(shape)

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a value of the kernel is not known while the kernel is being written")

    __add__, __radd__ = _methods("+")
    __sub__, __rsub__ = _methods("-")
    __mul__, __rmul__ = _methods("*")
    __and__, __rand__ = _methods("&")
    __or__, __ror__ = _methods("|")
    __xor__, __rxor__ = _methods("^")
    __lshift__, __rshift__ = _method("<<"), _method(">>")
    __lt__, __le__, __gt__, __ge__ = _method("<"), _method("<="), _method(">"), _method(">=")
    __eq__, __ne__ = _method("=="), _method("!=")  # type: ignore[assignment]
    truncating_quotient, remainder = _method("//"), _method("%")

    def _missing(self, *_: object) -> NoReturn:
        raise TypeError("no kernel has needed this operation yet: add it to the writer")

    __abs__ = __matmul__ = __mod__ = __setitem__ = _missing

    def __invert__(self) -> Value:
        return self.writer.combined(f"~{self}", self)

    def __neg__(self) -> Value:
        return self * -1  # Triton's own subtracts from 0, and so loses the sign of a zero.

    def __truediv__(self, other: Operand) -> Value:
        return self.writer.ieee("div", self, other)

    def __floordiv__(self, positive: Operand) -> Value:
        quotient = self.truncating_quotient(positive)
        return self.writer.where(quotient * positive > self, quotient - 1, quotient)

    def __getitem__(self, index: Any) -> Value:
        """Takes None, an ellipsis, ints, and slices of a whole axis or of its first place."""
        index = list(index) if isinstance(index, tuple) else [index]
        shape = np.broadcast_to(0, self.shape)[tuple(index)].shape
        parts = [each for each in index if each is not None]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        x = self
        for axis, (part, size) in enumerate(zip(parts, self.shape)):
            places = range(size)[part] if isinstance(part, slice) else [part]
            if len(places) < size:
                (place,) = places
                x = self.writer.taken(x, axis, place)
        return self.writer.reshape(x, shape)


class Writer(Backend):
    """It is its own namespace."""

    name = "triton"
    _has_ieee_floats = True
    uint8, int16, int32, int64 = map(DType, ("uint8", "int16", "int32", "int64"))
    float32, float64 = DType("float32"), DType("float64")

    def __init__(self, targets_ptx: bool) -> None:
        self.targets_ptx = targets_ptx
        self.lines: list[str] = []
        self._indent = ""

    @property
    def xp(self) -> Any:
        return self

    # Statements.

    def write(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def value(self, expression: str, shape: Shape = (), dtype: DType | None = None) -> Value:
        name = f"v{len(self.lines)}"
        self.write(f"{name} = {expression}")
        return Value(self, name, tuple(shape), dtype)

    def combined(self, expression: str, *operands: Operand, dtype: DType | None = None) -> Value:
        shapes = [each.shape for each in operands if isinstance(each, Value)]
        return self.value(expression, np.broadcast_shapes(*shapes), dtype)

    def call(self, function: str, *operands: Operand) -> Value:
        return self.combined(f"tl.{function}({', '.join(map(str, operands))})", *operands)

    def ieee(self, operation: str, *operands: Operand) -> Value:
        """A float32 "div" or "sqrt". On NVIDIA, Triton 3.4's own flush subnormals to zero."""
        if not self.targets_ptx:
            return self.call(f"{operation}_rn", *operands)
        registers = ", ".join(f"${each}" for each in range(1 + len(operands)))
        return self.combined(
            f"tl.inline_asm_elementwise('{operation}.rn.f32 {registers};', "
            f"'=f{',f' * len(operands)}', [{', '.join(map(str, operands))}], tl.float32, True, 1)",
            *operands,
        )

    @contextlib.contextmanager
    def while_below(self, counter: Value, end: Operand, step: int = 1) -> Iterator[None]:
        """A loop. What it carries from turn to turn is changed by `assign`."""
        self.write(f"while {counter} < {end}:")
        self._indent += "    "
        yield
        self.assign(counter, counter + step)
        self._indent = self._indent[:-4]

    def assign(self, variable: Value, new: Operand) -> None:
        self.write(f"{variable} = {new}")

    def load(self, pointer: Value, offset: Operand, mask: Value | None = None) -> Value:
        """Zeros outside the `mask`. Memory is reached as integers, whatever its dtype."""
        at = pointer + offset
        if mask is None:
            return self.bitcast(self.call("load", at), pointer.dtype)
        at = self.broadcast_to(at, np.broadcast_shapes(at.shape, mask.shape))
        return self.bitcast(self.call("load", at, mask, 0), pointer.dtype)

    def store(
        self, pointer: Value, offset: Operand, x: Operand, mask: Value, atomic: str = ""
    ) -> None:
        """`atomic` is "add", "max" or "min", to combine `x` with the integer that is there."""
        assert pointer.dtype is not None
        at, bits = pointer + offset, self.bitcast(x, DType(integer_like(pointer.dtype.name)))
        at = self.broadcast_to(at, np.broadcast_shapes(at.shape, bits.shape, mask.shape))
        if atomic:
            self.write(f"tl.atomic_{atomic}({at}, {bits}, {mask}, sem='relaxed')")
        else:
            self.write(f"tl.store({at}, {bits}, {mask})")

    # The backend's contract.

    def owns(self, x: object) -> bool:
        return isinstance(x, Value)

    def dtype(self, name: str) -> DType:
        return DType(name)

    def dtype_name(self, x: Any) -> str:
        return x.dtype.name

    def device(self, x: Any) -> None:
        return None

    def bitcast(self, x: Any, dtype: Any) -> Value:
        return self.combined(f"tl.cast({x}, {dtype}, bitcast=True)", x, dtype=dtype)

    # As much of the array API as the portable paths use.

    def astype(self, x: Operand, dtype: DType, copy: bool = True) -> Value:
        held = x.dtype if isinstance(x, Value) else None
        if held == DType("bfloat16"):
            x = self.bitcast(
                self.astype(self.bitcast(x, self.int16), self.int32) << 16, self.float32
            )
        elif held == DType("float16"):
            x = self.bitcast(x, "tl.float16")
        return self.combined(f"tl.cast({x}, {dtype})", x, dtype=dtype)

    def asarray(self, x: Value) -> Value:
        return x

    def arange(self, count: int) -> Value:
        return self.value(f"tl.arange(0, {count})", (count,))

    def zeros(self, shape: Shape, dtype: DType) -> Value:
        return self.value(f"tl.full({list(shape)}, 0, {dtype})", shape, dtype)

    def full_like(self, x: Value, fill: int) -> Value:
        return self.zeros(x.shape, self.int32) + fill

    def ones_like(self, x: Value) -> Value:
        return self.full_like(x, 1)

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        return self.call("where", condition, a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        return self.combined(f"tl.maximum({a}, {b}, propagate_nan=tl.PropagateNan.ALL)", a, b)

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.combined(f"tl.minimum({a}, {b}, propagate_nan=tl.PropagateNan.ALL)", a, b)

    def clip(self, x: Value, min: int | None = None, max: int | None = None) -> Value:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    bitwise_left_shift, bitwise_right_shift = operator.lshift, operator.rshift

    def abs(self, x: Value) -> Value:
        return self.call("abs", x)

    def sqrt(self, x: Value) -> Value:
        return self.ieee("sqrt", x)

    def isnan(self, x: Value) -> Value:
        return x != x

    def max(self, x: Value, axis: int | Shape | None = None, keepdims: bool = False) -> Value:
        return self._reduced("max", x, axis, keepdims)

    def min(self, x: Value, axis: int | Shape | None = None, keepdims: bool = False) -> Value:
        return self._reduced("min", x, axis, keepdims)

    def sum(self, x: Value, axis: int | Shape | None = None, keepdims: bool = False) -> Value:
        return self._reduced("sum", x, axis, keepdims)

    def count_nonzero(self, x: Array) -> Value:
        return self.sum(self.astype(x, self.int32))

    def _reduced(self, how: str, x: Value, axes: int | Shape | None, keepdims: bool) -> Value:
        """Along one axis, or all."""
        shape = np.broadcast_to(False, x.shape).any(axes, keepdims=keepdims).shape
        axis = axes % x.ndim if isinstance(axes, int) else None
        assert axis is not None or not shape
        return self.value(f"tl.{how}({x}, {axis}, keep_dims={keepdims})", shape)

    def reshape(self, x: Array, shape: Shape) -> Value:
        assert isinstance(x, Value)
        shape = np.broadcast_to(0, x.shape).reshape(shape).shape
        if shape == x.shape:
            return x
        # Only through new axes does Triton keep track of which addresses are neighbours.
        is_widened = [size for size in shape if size > 1] == list(x.shape)
        index = ", ".join(":" if size > 1 else "None" for size in shape)
        text = f"{x}[{index}]" if is_widened and x.ndim else f"tl.reshape({x}, {list(shape)})"
        return self.value(text, shape, x.dtype)

    def broadcast_to(self, x: Value, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        return self.value(f"tl.broadcast_to({x}, {list(shape)})", shape, x.dtype)

    def moveaxis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.ndim))
        order.insert(destination % x.ndim, order.pop(source))
        if order == sorted(order):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        return self.value(f"tl.permute({x}, {order})", shape, x.dtype)

    def stack(self, values: Sequence[Array], axis: int = 0) -> Value:
        """The last one is repeated, up to a power of two."""
        values = [*values, *[values[-1]] * (power_of_two(len(values)) - len(values))]
        joined = self.reshape(self._joined(values), (*values[0].shape, len(values)))
        return self.moveaxis(joined, -1, axis)

    def _joined(self, values: Sequence[Array]) -> Array:
        if len(values) == 1:
            return values[0]
        even, odd = self._joined(values[::2]), self._joined(values[1::2])
        return self.value(f"tl.join({even}, {odd})", (*even.shape, 2), even.dtype)

    def taken(self, x: Value, axis: int, place: int) -> Value:
        """One place along an axis, which is left one long."""
        x = self.moveaxis(x, axis, -1)
        while x.shape[-1] > 1:
            pairs = self.reshape(x, (*x.shape[:-1], -1, 2))
            x = self.value(f"tl.split({pairs})[{place % 2}]", pairs.shape[:-1], x.dtype)
            place //= 2
        return self.moveaxis(x, -1, axis)


def power_of_two(least: int) -> int:
    """The smallest one that is not below `least`."""
    return 1 << (least - 1).bit_length()
