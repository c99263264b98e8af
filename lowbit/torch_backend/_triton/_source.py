"""Writes the Triton kernel of a conversion.

The arithmetic is not written a second time: the portable path's runs once, on values that note
each operation down as a line of Triton, with the format's constants folded in.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from lowbit._conversion import Conversion
from lowbit._stream import BLOCK
from lowbit.backend import Backend
from lowbit.rounding import _generator, _recode

TILE = 2048  # Elements for each program: with four warps, one block of the stream for each thread.


class Variant(NamedTuple):
    """All that a kernel's source depends on."""

    conversion: Conversion
    axes: int
    """0 if the input and the output are both contiguous, or else how many axes they have."""
    stream_per_row: bool
    """Whether each row loads its (key, offset) from `streams`, in place of taking arguments."""
    aligned: bool
    """Whether every row starts with a block of the stream."""


def _operator(symbol: str, reflected: bool = False) -> Callable[[_Value, Any], Any]:
    def method(self: _Value, other: Any) -> _Value:
        left, right = (other, self) if reflected else (self, other)
        return self.writer.value(f"({left}) {symbol} ({right})")

    return method


class _Value:
    """A variable of the kernel."""

    def __init__(self, writer: _Writer, name: str, dtype: str = "") -> None:
        self.writer, self.name, self.dtype = writer, name, dtype

    def __str__(self) -> str:
        return self.name

    def __invert__(self) -> _Value:
        return self.writer.value(f"~{self}")

    def __bool__(self) -> bool:
        raise TypeError("a value of the kernel is not known while the kernel is being written")


for _name, _symbol in {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}.items():
    setattr(_Value, f"__{_name}__", _operator(_symbol))
    setattr(_Value, f"__r{_name}__", _operator(_symbol, reflected=True))
for _name, _symbol in {"eq": "==", "ne": "!=", "lt": "<", "gt": ">", "ge": ">="}.items():
    setattr(_Value, f"__{_name}__", _operator(_symbol))


class _Writer(Backend):
    """A backend, and its namespace. Arrays of every dtype reach the kernel as integers."""

    name = "triton"
    int32, float32 = "tl.int32", "tl.float32"

    def __init__(self) -> None:
        self.lines: list[str] = []

    @property
    def xp(self) -> Any:
        return self

    def value(self, expression: str, dtype: str = "") -> _Value:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return _Value(self, name, dtype)

    def owns(self, x: object) -> bool:
        return isinstance(x, _Value)

    def dtype(self, name: str) -> str:
        return f"tl.{_recode.integer_like(name)}"

    def bitcast(self, x: Any, dtype: Any) -> _Value:
        return self.value(f"{x}.to({dtype}, bitcast=True)")

    def astype(self, x: Any, dtype: str, copy: bool = True) -> _Value:
        return self.value(f"{x}.to({dtype})")

    def where(self, condition: Any, a: Any, b: Any) -> _Value:
        return self.value(f"tl.where({condition}, {a}, {b})")

    def clip(self, x: Any, min: int | None = None, max: int | None = None) -> Any:
        x = x if min is None else self.value(f"tl.maximum({x}, {min})")
        return x if max is None else self.value(f"tl.minimum({x}, {max})")

    def full_like(self, x: Any, fill: int) -> _Value:
        return self.value(f"tl.full({x}.shape, {fill}, tl.int32)")


def source(variant: Variant) -> str:
    """A module whose `kernel` converts rows of `length` elements, in `tiles` programs a row."""
    conversion, axes = variant.conversion, variant.axes
    writer = _Writer()
    lines = writer.lines
    lines += [
        "program = tl.program_id(0).to(tl.int64)",
        f"blocks = tl.arange(0, {TILE // BLOCK})[:, None] * {BLOCK}",
        f"lane = tl.arange(0, {BLOCK})[None, :]",
    ]
    if variant.stream_per_row:
        lines += [
            f"row, start = program // tiles, program % tiles * {TILE}",
            "key, offset = tl.load(streams + 2 * row), tl.load(streams + 2 * row + 1)",
        ]
    else:
        lines.append(f"row, start = 0, program * {TILE}")
    if not variant.aligned:
        lines.append(f"start -= offset & {BLOCK - 1}")
    lines += [
        "at = start + blocks + lane",
        "inside = at < length" if variant.aligned else "inside = (at >= 0) & (at < length)",
        "at += row * length",
    ]
    for axis in reversed(range(axes)):
        lines += [
            f"x, out = x + at % size{axis} * x_step{axis}, out + at % size{axis} * out_step{axis}",
            f"at = at // size{axis}",
        ]
    if not axes:
        lines.append("x, out = x + at, out + at")

    x: Any = None
    random = None
    if conversion.operation != "random_bits":
        x = writer.value("tl.load(x, inside, other=0)", writer.dtype(conversion.source))
    if conversion.reads_stream():
        key, index = (
            (writer.value(f"({wide} >> 32).to(tl.int32)"), writer.value(f"{wide}.to(tl.int32)"))
            for wide in ("key", writer.value("offset + start + blocks"))
        )
        lane: Any = _Value(writer, "lane")
        random = _generator.at_each_index(writer.xp, key, index, lane)
    lines.append(f"tl.store(out, {_recode.apply(writer, conversion, x, random)}, inside)")

    layout = [f"{name}{axis}" for name in ("size", "x_step", "out_step") for axis in range(axes)]
    arguments = ["x, out, streams, key: tl.int64, offset: tl.int64, length, tiles", *layout]
    return "\n    ".join(
        [
            "import triton\nimport triton.language as tl\n\n\n"
            "@triton.jit(do_not_specialize=['key', 'offset'])\n"
            f"def kernel({', '.join(arguments)}):",
            *lines,
        ]
    )
