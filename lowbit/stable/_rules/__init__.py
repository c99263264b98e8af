"""The scale rules: functions of `Real` and `Complex` numbers. Four modules fill the table."""

from lowbit.stable._rules import arithmetic, exponentials, order, tails  # noqa: F401
