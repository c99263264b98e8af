"""Where rounding to nearest takes a magnitude out of a format's range.

The answers are edges: the first code of the source's format that reaches some magnitude. float16
ends at 65504 and would go on to 65536, so overflow starts at 65520. The first bfloat16 to reach
that is 65536, whose code is the edge. If no finite value does, the edge is the code of overflow.
"""

from __future__ import annotations

from lowbit._exact import UNIT, units
from lowbit.formats import Format


def edge(source: Format, magnitude: float) -> int:
    """The first code of `source` that reaches `magnitude`."""
    return source._code_reaching(units(magnitude))


def power_edge(source: Format, exponent: int) -> int:
    """The first code of `source` that reaches ``2**exponent``."""
    return source._code_reaching(1 << max(exponent - UNIT, 0))


def overflow_edge(source: Format, target: Format) -> int:
    """The first code of `source` that rounds to more than the largest value of `target`."""
    return source._code_reaching(least_rounding_past(target, target._max_code))


def nonzero_edge(source: Format, target: Format) -> int:
    """The first code of `source` that is above half the smallest value of `target`."""
    return source._code_reaching(units(target.min_subnormal) // 2 + 1)


def normal_edge(source: Format, target: Format) -> int:
    """The first code of `source` that rounds to a normal value of `target`."""
    if not target._sign_bits:  # It has no subnormals.
        return nonzero_edge(source, target)
    return source._code_reaching(least_rounding_past(target, (1 << target.mantissa_bits) - 1))


def least_rounding_past(fmt: Format, code: int) -> int:
    """The least magnitude, in units, that rounds to a later code. A tie goes to the even one."""
    value = fmt._value(code)
    return units(value) + units(fmt.ulp(value)) // 2 + (code % 2 == 0)
