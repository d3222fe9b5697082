"""The rules, one to a file."""

from fastnan_lint.catalogue import Code
from fastnan_lint.rules.nan001_unguarded_log import unguarded_log
from fastnan_lint.rules.nan002_unguarded_division import unguarded_division
from fastnan_lint.rules.nan003_misplaced_eps import misplaced_eps
from fastnan_lint.rules.nan004_unguarded_sqrt import unguarded_sqrt
from fastnan_lint.rules.nan005_anomaly_mode import anomaly_mode
from fastnan_lint.rules.nan006_log_of_softmax import log_of_softmax
from fastnan_lint.rules.nan007_unstable_exp import unstable_exp
from fastnan_lint.rules.nan008_unguarded_power import unguarded_power
from fastnan_lint.rules.nan009_inverse_trig_domain import inverse_trig_domain
from fastnan_lint.rules.nan010_unsafe_where_branch import unsafe_where_branch
from fastnan_lint.rules.nan011_inf_times_mask import inf_times_mask
from fastnan_lint.rules.nan012_nan_comparison import nan_comparison
from fastnan_lint.rules.nan013_vanishing_eps import vanishing_eps
from fastnan_lint.rules.nan014_float16_overflow import float16_overflow
from fastnan_lint.rules.nan015_std_of_one import std_of_one
from fastnan_lint.rules.nan016_masked_softmax import masked_softmax
from fastnan_lint.rules.nan017_empty_mean import empty_mean
from fastnan_lint.rules.rule import Rule

__all__ = ["BY_PRECEDENCE", "RULES", "Rule"]

# One fault gives one finding, from the first of these rules that reports it.
BY_PRECEDENCE = (
    anomaly_mode,
    nan_comparison,
    unsafe_where_branch,
    vanishing_eps,
    unstable_exp,
    misplaced_eps,
    log_of_softmax,
    inf_times_mask,
    unguarded_sqrt,  # before log and division: an eps inside the root guards those too
    unguarded_power,
    unguarded_log,
    unguarded_division,
    inverse_trig_domain,
    float16_overflow,
    std_of_one,
    masked_softmax,
    empty_mean,
)
RULES: dict[Code, Rule] = {rule.code: rule for rule in sorted(BY_PRECEDENCE, key=lambda rule: rule.code)}
