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


def lost_result(operation: str, dtype: str = "float64") -> OverflowError:
    return OverflowError(
        f"{operation} has no scale rule, and some of its results do not fit {dtype}: rescale its "
        "operands, give it a rule with register_scale_rule, or call it on .to_array() outside "
        "stabilize to accept inf and 0"
    )


def refused(operation: str) -> OverflowError:
    return OverflowError(
        f"{operation} has no scale rule, and so stabilize(strict=True) refuses it: give it one "
        "with register_scale_rule, or leave strict off to run it wherever its values fit"
    )
