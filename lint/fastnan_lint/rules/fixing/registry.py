"""Which fixes to try for which rule."""

import re
from collections.abc import Callable

from fastnan_lint.analysis.hazard import Hazard
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.fixing import anomaly_mode, exponentials, guards, logarithms, nan_comparison
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.import_order import ImportOrder
from fastnan_lint.rules.fixing.site import Site
from fastnan_lint.sources.parsed_cell import ParsedCell

_Fixer = Callable[[Site], Fix | None]

_STABLE_LOGS = (logarithms.log_softmax, logarithms.log_sigmoid)
_STABLE_EXPS = (
    exponentials.softplus,
    exponentials.logaddexp,
    exponentials.logsumexp,
    exponentials.softmax,
    exponentials.sigmoid,
)
# The first fixer that has something to offer wins, so the safe ones come first.
_FIXERS: dict[Code, tuple[_Fixer, ...]] = {
    Code.UNGUARDED_LOG: (*_STABLE_LOGS, *_STABLE_EXPS, guards.clamp_operand),
    Code.UNGUARDED_DIVISION: (*_STABLE_EXPS, guards.pad_denominator),
    Code.MISPLACED_EPS: (
        guards.move_eps_inside,
        guards.pad_denominator,
        guards.clamp_operand,
        guards.clamp_base,
    ),
    Code.UNGUARDED_SQRT: (guards.clamp_operand, guards.clamp_base),
    Code.ANOMALY_MODE: (anomaly_mode.remove_anomaly_mode,),
    Code.LOG_OF_SOFTMAX: (*_STABLE_LOGS, guards.clamp_operand),
    Code.UNSTABLE_EXP: _STABLE_EXPS,
    Code.UNGUARDED_POWER: (guards.clamp_base,),
    Code.INVERSE_TRIG_DOMAIN: (guards.clamp_operand,),
    Code.NAN_COMPARISON: (nan_comparison.isnan,),
}


def propose_fix(hazard: Hazard, cell: ParsedCell, imports: ImportOrder) -> Fix | None:
    # What the faulty code itself uses is there by the time it runs.
    missing = imports.missing_at(hazard.node, cell) - set(re.findall(r"\w+", cell.code(hazard.node)))
    for fixer in _FIXERS.get(hazard.code, ()):
        if fix := fixer(Site(hazard, cell, missing)):
            return fix
    return None
