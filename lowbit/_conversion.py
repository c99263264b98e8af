"""The operations of the rounding API, as plain data that every path can run."""

from __future__ import annotations

import re
from typing import NamedTuple

from lowbit.formats import _BY_DTYPE, _DTYPE_NAMES, Format, _from_spec

# The order of these three is that of the core's enums.
OPERATIONS = ("encode", "decode", "round_to", "random_bits")
ROUNDINGS = ("nearest", "nearest_away", "toward_zero", "up", "down", "stochastic")
FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Conversion(NamedTuple):
    """What to do to each element. `source` and `result` are the names of dtypes.

    Encoding gives codes, or with the format's own dtype as `result` the same bits in that dtype.
    """

    operation: str
    fmt: Format
    source: str
    result: str
    rounding: str = "nearest"
    saturate: bool = False

    # These two are not properties, which torch 2.8 can't compile on a named tuple.

    def reads_stream(self) -> bool:
        return self.rounding == "stochastic"

    def has_gradient(self) -> bool:
        return self.operation in ("encode", "round_to") and self.result != code_dtype(self.fmt)

    @property
    def saturates(self) -> bool:
        return self.saturate or not self.fmt.has_nan

    @property
    def saturated_code(self) -> int:
        """The code of the largest value that both the format and the result can hold."""
        if self.operation != "round_to":
            return self.fmt._max_code
        holder = _BY_DTYPE[self.result]
        largest = holder._value(holder._code_at_most(self.fmt.max))
        return max(self.fmt._code_at_most(largest), 0)

    def to_text(self) -> str:
        """The form that torch's operators take, and so that saved programs hold."""
        overflow = "saturate" if self.saturate else "overflow"
        return " ".join(
            [self.operation, self.fmt._spec, self.source, self.result, self.rounding, overflow]
        )

    @staticmethod
    def from_text(text: str) -> Conversion:
        try:
            operation, spec, source, result, rounding, overflow = text.split(" ")
            fmt = _from_spec(spec)
        except ValueError as error:
            raise ValueError(f"{text!r} describes no conversion") from error
        conversion = Conversion(operation, fmt, source, result, rounding, overflow == "saturate")
        if not conversion._is_valid() or conversion.to_text() != text:
            raise ValueError(f"{text!r} describes no conversion")
        return conversion

    def _is_valid(self) -> bool:
        if self.rounding not in ROUNDINGS or not self.fmt._is_narrow:
            return False
        codes = code_dtype(self.fmt)
        if self.operation == "random_bits":
            return self.result == "int32" and self.reads_stream()
        if self.operation == "decode":
            return self.source == codes and self.result in FLOAT_DTYPES and not self.reads_stream()
        results = {"encode": (codes, _DTYPE_NAMES.get(self.fmt._spec)), "round_to": (self.source,)}
        return self.source in FLOAT_DTYPES and self.result in results.get(self.operation, ())


class Regrouping(NamedTuple):
    """Packing codes of `bits` bits into bytes, or else unpacking them."""

    packing: bool
    bits: int

    def to_text(self) -> str:
        return f"{'pack' if self.packing else 'unpack'} {self.bits}"

    @staticmethod
    def from_text(text: str) -> Regrouping:
        if not re.fullmatch("(un)?pack [1-8]", text):
            raise ValueError(f"{text!r} describes no packing")
        return Regrouping(text.startswith("pack"), int(text[-1]))


def code_dtype(fmt: Format) -> str:
    return "uint8" if fmt.bits <= 8 else "uint16"
