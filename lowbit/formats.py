"""Floating-point formats as data. Every constant in lowbit, the C++'s too, derives from these.

A code is a sign, an exponent and a mantissa, side by side. In E4M3, whose bias is 7, 0 1001 100 is
1.100 in binary times 2**(9 - 7), which is 6. Without their signs, codes rise as their values do.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import Union

from lowbit._arguments import as_int
from lowbit._exact import UNIT, ldexp, units
from lowbit._typing import DType

__all__ = [
    "BF16",
    "E2M1",
    "E2M3",
    "E3M2",
    "E3M4",
    "E4M3",
    "E4M3FNUZ",
    "E5M2",
    "E5M2FNUZ",
    "E8M0",
    "FP16",
    "Format",
    "as_format",
]

_SPECIALS = ("ieee", "fn", "fnuz", "fnu", "finite")
_MOST_VALUES = 2**24


@dataclass(frozen=True, repr=False)
class Format:
    """A binary floating-point format. Two are equal if they give every code the same meaning.

    Args:
        exponent_bits: The width of the exponent field.
        mantissa_bits: The width of the mantissa field, without the implicit bit.
        bias: The exponent's bias. By default ``2**(exponent_bits - 1) - 1``, and one more for
            ``"fnuz"``.
        specials: Which codes are not finite numbers.

            - ``"ieee"``: the top exponent holds inf and the NaNs.
            - ``"fn"``: no inf; the all-ones code of each sign is NaN.
            - ``"fnuz"``: no inf and no -0, whose code is NaN.
            - ``"fnu"``: no inf, sign, zero or subnormals; the all-ones code is NaN.
            - ``"finite"``: neither inf nor NaN.
        name: What to call it in messages.

    The rounding functions take any format of up to 16 bits within float32's range.

    >>> Format(4, 3, specials="fn") == E4M3
    True
    >>> mine = Format(6, 5, bias=40)
    >>> mine.bits, mine.max, mine.has_inf
    (12, 8257536.0, True)
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int = None  # type: ignore[assignment]  # None is replaced at once.
    specials: str = "ieee"
    name: str = field(default="", compare=False)
    _spec: str = field(default="", compare=False, init=False)
    # Whether it has at most 16 bits, and float32 holds all its values.
    _is_narrow: bool = field(default=False, compare=False, init=False)

    def __post_init__(self) -> None:
        if self.specials not in _SPECIALS:
            raise ValueError(f"specials must be one of {_SPECIALS}, got {self.specials!r}")
        self._settle_int("exponent_bits", 1, 11)
        self._settle_int("mantissa_bits", 0, 52)
        if self.bias is None:
            usual = 2 ** (self.exponent_bits - 1) - (0 if self.specials == "fnuz" else 1)
            object.__setattr__(self, "bias", usual)
        self._settle_int("bias", -1023, 1074)
        spec = f"e{self.exponent_bits}m{self.mantissa_bits}_bias{self.bias}_{self.specials}"
        object.__setattr__(self, "_spec", spec)
        object.__setattr__(self, "specials", str(self.specials))  # NumPy has its own strings too.
        object.__setattr__(self, "name", str(self.name or spec))
        if self.has_inf and self.mantissa_bits == 0:
            raise ValueError(
                "mantissa_bits=0 leaves specials='ieee' no code for NaN: use specials='fn'"
            )
        if self._max_code < max(1, self._sign_bits << self.mantissa_bits):
            raise ValueError(f"{spec} has no normal values: give it more exponent_bits")
        if self._max_exponent > 1023 or self._min_exponent - self.mantissa_bits < -1074:
            raise ValueError(f"{spec} has values beyond float64's range: change its bias")
        in_float32 = self._max_exponent <= 127 and self._min_exponent - self.mantissa_bits >= -149
        object.__setattr__(self, "_is_narrow", self.bits <= 16 and in_float32)

    def _settle_int(self, name: str, low: int, high: int) -> None:
        """Checks a field, and makes it a plain int, which any pickle or JSON can hold."""
        value = as_int(name, getattr(self, name))
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {value}")
        object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[type[Format], tuple[int, int, int, str, str]]:
        return Format, (self.exponent_bits, self.mantissa_bits, self.bias, self.specials, self.name)

    def __repr__(self) -> str:
        return (
            f"Format({self.exponent_bits}, {self.mantissa_bits}, bias={self.bias}, "
            f"specials={self.specials!r}, name={self.name!r})"
        )

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        """The width of a code."""
        return self._sign_bits + self.exponent_bits + self.mantissa_bits

    @property
    def has_inf(self) -> bool:
        """Whether some code is infinite."""
        return self.specials == "ieee"

    @property
    def has_nan(self) -> bool:
        """Whether some code is NaN."""
        return self.specials != "finite"

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self._value(self._max_code)

    @property
    def min_normal(self) -> float:
        """The smallest positive value with full precision."""
        return ldexp(1, self._min_exponent)

    @property
    def min_subnormal(self) -> float:
        """The smallest positive value: `min_normal` in a format without subnormals."""
        return self._value(self._sign_bits)

    @property
    def eps(self) -> float:
        """The spacing of the normal values, relative to the power of two below them."""
        return math.ldexp(1, -self.mantissa_bits)

    @property
    def unit_roundoff(self) -> float:
        """The bound on the relative error of rounding to nearest among the normal values."""
        return self.eps / 2

    def ulp(self, x: float) -> float:
        """The spacing of the values around ``abs(x)``, as if the exponent had no top.

        >>> BF16.ulp(283), E4M3.ulp(0)
        (2.0, 0.001953125)
        """
        magnitude = abs(float(x))
        if not math.isfinite(magnitude):
            return magnitude
        return ldexp(1, self._ulp_exponent(units(magnitude)))

    def next_up(self, x: float) -> float:
        """The smallest value above `x`, or inf if no finite one is.

        >>> BF16.next_up(280), BF16.next_up(283), E4M3.next_up(448)
        (282.0, 284.0, inf)
        """
        x = float(x)
        return x if math.isnan(x) else self._value_at(self._rank_reaching(units(x) + 1))

    def next_down(self, x: float) -> float:
        """The largest value below `x`, or -inf if no finite one is.

        >>> BF16.next_down(283), E4M3.next_down(float("inf"))
        (282.0, 448.0)
        """
        x = float(x)
        return x if math.isnan(x) else self._value_at(self._rank_reaching(units(x)) - 1)

    def values(self, low: float | None = None, high: float | None = None) -> list[float]:
        """The finite values from `low` to `high`, ends included, sorted, with one zero.

        >>> E2M1.values(-1, 3)
        [-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0]
        """
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
        if math.isnan(low) or math.isnan(high):
            raise ValueError(f"low and high must be numbers or None, got {low} and {high}")
        ranks = range(self._rank_reaching(units(low)), self._rank_reaching(units(high) + 1))
        if (count := ranks.stop - ranks.start) > _MOST_VALUES:
            raise ValueError(
                f"{self.name} has {count} values from low={low} to high={high}, too many to list: "
                "narrow the interval"
            )
        return [self._value_at(rank) for rank in ranks]

    # Codes. Those named here are without their sign bit. An int magnitude is in `_exact.units`.

    @property
    def _sign_bits(self) -> int:
        """1, or 0 in the formats without a sign, zero or subnormals."""
        return 0 if self.specials == "fnu" else 1

    @property
    def _has_negative_zero(self) -> bool:
        return self.specials not in ("fnuz", "fnu")

    @property
    def _min_exponent(self) -> int:
        return self._sign_bits - self.bias

    @property
    def _max_exponent(self) -> int:
        return (self._max_code >> self.mantissa_bits) - self.bias

    @property
    def _max_code(self) -> int:
        """The code of `max`. The next one is that of overflow: inf, or else NaN."""
        all_ones = (1 << (self.exponent_bits + self.mantissa_bits)) - 1
        if self.has_inf:
            return all_ones - (1 << self.mantissa_bits)
        return all_ones - 1 if self.specials in ("fn", "fnu") else all_ones

    @property
    def _nan_code(self) -> int:
        """What NaN is encoded as: the quiet NaN, the only NaN, or `max` for want of any."""
        quiet_bit = 1 << (self.mantissa_bits - 1) if self.has_inf else 0
        return self._max_code + 1 + quiet_bit if self.has_nan else self._max_code

    def _ulp_exponent(self, magnitude: int) -> int:
        return max(magnitude.bit_length() - 1 + UNIT, self._min_exponent) - self.mantissa_bits

    def _value(self, code: int) -> float:
        width = self.mantissa_bits
        binade = code >> width or self._sign_bits  # Subnormals are spaced as the first normals are.
        return ldexp(code - ((binade - 1) << width), binade - self.bias - width)

    def _code_reaching(self, magnitude: int) -> int:
        """The first code whose value is at least `magnitude`. That of overflow if none is."""
        width, exponent = self.mantissa_bits, self._ulp_exponent(magnitude)
        significand = -(-magnitude >> (exponent - UNIT))  # Rounded up.
        code = ((exponent + width + self.bias - 1) << width) + significand
        return min(max(code, 0), self._max_code + 1)

    def _code_at_most(self, magnitude: float) -> int:
        """The code of the largest value that does not exceed `magnitude`; -1 if none."""
        return self._code_reaching(units(magnitude) + 1) - 1

    # Ranks number the finite values in order: a value's rank is its code, negated with it.

    def _value_at(self, rank: int) -> float:
        if not -self._max_code * self._sign_bits <= rank <= self._max_code:
            return math.inf if rank > 0 else -math.inf
        return self._value(rank) if rank >= 0 else -self._value(-rank)

    def _rank_reaching(self, x: int) -> int:
        """The rank of the first value that is at least `x`."""
        if x > 0:
            return self._code_reaching(x)
        return 1 - self._code_reaching(1 - x) if self._sign_bits else 0


FormatLike = Union[Format, str, DType]
"""A `Format`, its name, or a framework's dtype."""


E4M3 = Format(4, 3, specials="fn", name="e4m3")
E5M2 = Format(5, 2, name="e5m2")
E4M3FNUZ = Format(4, 3, specials="fnuz", name="e4m3fnuz")
E5M2FNUZ = Format(5, 2, specials="fnuz", name="e5m2fnuz")
E3M4 = Format(3, 4, name="e3m4")
E3M2 = Format(3, 2, specials="finite", name="e3m2")
E2M3 = Format(2, 3, specials="finite", name="e2m3")
E2M1 = Format(2, 1, specials="finite", name="e2m1")
E8M0 = Format(8, 0, specials="fnu", name="e8m0")
BF16 = Format(8, 7, name="bf16")
FP16 = Format(5, 10, name="fp16")

# By the names of their dtypes, which torch, JAX and ml_dtypes share.
_BY_DTYPE = {
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "float8_e4m3fnuz": E4M3FNUZ,
    "float8_e5m2fnuz": E5M2FNUZ,
    "float8_e3m4": E3M4,
    "float6_e3m2fn": E3M2,
    "float6_e2m3fn": E2M3,
    "float4_e2m1fn": E2M1,
    "float8_e8m0fnu": E8M0,
    "bfloat16": BF16,
    "float16": FP16,
    "float8_e4m3": Format(4, 3, name="float8_e4m3"),
    "float8_e4m3b11fnuz": Format(4, 3, bias=11, specials="fnuz", name="e4m3b11fnuz"),
    "float32": Format(8, 23, name="fp32"),
    "float64": Format(11, 52, name="fp64"),
}
_BY_NAME = {
    **{fmt.name: fmt for fmt in _BY_DTYPE.values()},
    **_BY_DTYPE,
    "e4m3fn": E4M3,
    "float4_e2m1fn_x2": E2M1,
}
_DTYPE_NAMES = {fmt._spec: name for name, fmt in _BY_DTYPE.items()}


def as_format(fmt: FormatLike) -> Format:
    """The `Format` that a short name, an ml_dtypes name or a torch, JAX or NumPy dtype stands for.

    >>> as_format("E4M3") is as_format("float8_e4m3fn") is E4M3
    True
    >>> as_format("float8_e4m3").has_inf  # Another format, despite its name.
    True
    """
    return _as_format(fmt, "fmt")


def _as_format(fmt: FormatLike, argument: str) -> Format:
    if isinstance(fmt, Format):
        return fmt
    name = _name_of(fmt)
    if name is None:
        raise TypeError(
            f"{argument} must be a Format, a name such as 'e4m3' or a dtype, got "
            f"{type(fmt).__name__}"
        )
    if name not in _BY_NAME:
        known = ", ".join(known.name for known in _BY_DTYPE.values())
        raise ValueError(
            f"{argument} is the unknown format {name!r}: use a Format or one of {known}"
        )
    return _BY_NAME[name]


def _name_of(fmt: object) -> str | None:
    """The lower-case name of a dtype of any framework, found without importing one."""
    if isinstance(fmt, str):
        return fmt.lower()
    if isinstance(fmt, type):  # np.float16, ml_dtypes.bfloat16, jnp.bfloat16
        return fmt.__name__
    for module in ("torch", "numpy"):  # One that isn't imported yet, or not whole, has no dtypes.
        if isinstance(fmt, getattr(sys.modules.get(module), "dtype", ())):
            return str(fmt).rpartition(".")[2]
    return None


def _from_spec(spec: str) -> Format:
    """The inverse of `Format._spec`."""
    widths, bias, specials = spec.split("_")
    exponent_bits, mantissa_bits = widths[1:].split("m")
    return Format(int(exponent_bits), int(mantissa_bits), int(bias[len("bias") :]), specials)
