"""The scale rules: functions of `Real` and `Complex` numbers. Three modules fill the table."""

from lowbit.stable._rules import arithmetic, exponentials, order  # noqa: F401
