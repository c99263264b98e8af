"""The errors of values that leave STensor's range, or that of plain floats."""


class ExponentOverflow(Exception):
    """Becomes an OverflowError once it is known which operation to blame."""


def exponent_overflow(operation: str) -> OverflowError:
    return OverflowError(
        f"{operation} gives a value above 2**(2**29), the largest that an STensor holds: work with "
        "its logarithm"
    )


def no_rule(operation: str, dtype: str = "float64") -> OverflowError:
    return OverflowError(
        f"{operation} has no scale rule for these STensors, and some of their values do not fit "
        f"{dtype}: rescale them first, or take .to_array() to accept inf and 0 for those"
    )


def unfit_conversion(conversion: str, dtype: str) -> OverflowError:
    return OverflowError(
        f"{conversion} needs plain floats, and some of this STensor's values do not fit {dtype}: "
        "take .to_array() to accept inf and 0 for those"
    )
