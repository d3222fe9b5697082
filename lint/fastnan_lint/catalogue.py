"""The rule codes. Imports nothing heavy, so that a run-time diagnosis can name the same rule as a finding."""

from enum import StrEnum


class Code(StrEnum):
    """A rule's code. Codes are released: never renumber or reuse one."""

    UNGUARDED_LOG = "NAN001"
    UNGUARDED_DIVISION = "NAN002"
    MISPLACED_EPS = "NAN003"
    UNGUARDED_SQRT = "NAN004"
    ANOMALY_MODE = "NAN005"
    LOG_OF_SOFTMAX = "NAN006"
    UNSTABLE_EXP = "NAN007"
    UNGUARDED_POWER = "NAN008"
    INVERSE_TRIG_DOMAIN = "NAN009"
    UNSAFE_WHERE_BRANCH = "NAN010"
    INF_TIMES_MASK = "NAN011"
    NAN_COMPARISON = "NAN012"
    VANISHING_EPS = "NAN013"
    FLOAT16_OVERFLOW = "NAN014"
    STD_OF_ONE = "NAN015"
    MASKED_SOFTMAX = "NAN016"
    EMPTY_MEAN = "NAN017"


# No rule, and so neither selected nor silenced: a suppression that `--report-unused-ignores` found stale.
UNUSED_IGNORE = "NAN100"
