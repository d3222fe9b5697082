"""What can be wrong with a suppression comment: it names no rule, or it has nothing to silence."""

from collections.abc import Iterator

from fastnan_lint.catalogue import UNUSED_IGNORE, Code
from fastnan_lint.findings import Confidence, Finding, Place, Problem
from fastnan_lint.sources.document import CellNumber
from fastnan_lint.sources.suppression import Suppressions

_CODES = frozenset(map(str, Code))


def unknown_codes(path: str, cell: CellNumber, suppressions: Suppressions) -> Iterator[Problem]:
    for directive in suppressions.own_directives():
        for code in directive.codes or ():
            if code not in _CODES:
                place = Place(cell, *suppressions.lines.position(directive.start))
                yield Problem(path, f"unknown rule code '{code}' in a suppression; see --list-rules", place)


def unused_ignores(path: str, cell: CellNumber, suppressions: Suppressions) -> Iterator[Finding]:
    """Ask only once the whole file has been checked."""
    for directive in suppressions.own_directives():
        stale = ", ".join(code for code in directive.codes or () if code not in directive.used)
        if directive.used and not stale:
            continue
        lines = suppressions.lines
        start, end = (Place(cell, *lines.position(offset)) for offset in (directive.start, directive.end))
        advice = f"remove {stale} from it" if directive.used or directive.is_shared else "remove it"
        yield Finding(
            path=path,
            start=start,
            end=end,
            code=UNUSED_IGNORE,
            confidence=Confidence.HIGH,
            message=f"unused suppression: the {directive.reach} has no {stale or 'finding'}; {advice}",
            evidence="",
            advice=advice,
            fixable=None,
            source_line=lines.text(start.line),
        )
