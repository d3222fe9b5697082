"""Which fixes to try for which rule."""

from fastnan_lint.cells import ParsedCell
from fastnan_lint.engine import Hazard
from fastnan_lint.fixes.fix import Fix


def propose_fix(hazard: Hazard, cell: ParsedCell) -> Fix | None:
    return None
