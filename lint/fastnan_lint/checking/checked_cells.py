"""From parsed cells to the findings that the user wants to hear of, each with its place and its fix."""

from collections.abc import Sequence
from typing import NamedTuple

from fastnan_lint.analysis.hazard import Hazard
from fastnan_lint.checking.dispatch import Checker
from fastnan_lint.checking.selection import Selection
from fastnan_lint.findings import Finding
from fastnan_lint.rules import RULES
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.import_order import ImportOrder
from fastnan_lint.sources.parsed_cell import ParsedCell
from fastnan_lint.sources.positions import Span


class Located(NamedTuple):
    """A hazard, where it is, and its automatic fix."""

    hazard: Hazard
    cell: ParsedCell
    span: Span
    fix: Fix | None


class CheckedCells:
    """The cells of one script or notebook so far."""

    def __init__(self, selection: Selection) -> None:
        self.held_back = 0  # findings that only their confidence keeps from being reported
        self._selection = selection
        self._checker = Checker()
        self._cells: list[ParsedCell] = []
        self._imports = ImportOrder()
        self._ignored_in_file: set[str] = set()

    def extend(self, cells: Sequence[ParsedCell]) -> list[Located]:
        """Check `cells`, which run after the earlier ones. Return the findings in the source's order."""
        self._cells += cells
        for cell in cells:
            self._imports.add(cell)
            self._ignored_in_file |= cell.suppressions.ignored_in_file()
        found = {}
        for hazard in self._checker.check([cell.module for cell in cells]):
            cell = self._cells[hazard.module_index]
            if hazard.code not in self._selection.codes or self._is_silenced(hazard, cell):
                continue
            if not self._is_sure_enough(hazard):
                self.held_back += 1
                continue
            span = cell.span(hazard.node)
            found[hazard.module_index, span.start, hazard.code, span.end] = Located(
                hazard, cell, span, self._fix(hazard, cell)
            )
        return [found[key] for key in sorted(found)]

    def finding(self, located: Located, path: str, file_line: int) -> Finding:
        hazard, cell, span = located.hazard, located.cell, located.span
        start, evidence = cell.place(span.start), self._evidence(hazard)
        return Finding(
            path=path,
            start=start,
            end=cell.place(span.end),
            file_line=file_line,
            code=hazard.code,
            confidence=hazard.confidence,
            message=f"{hazard.what}{f' ({evidence})' if evidence else ''}; {hazard.advice}",
            evidence=evidence,
            advice=hazard.advice,
            fixable=located.fix.safety if located.fix else None,
            source_line=cell.lines.text(start.line),
        )

    def _is_sure_enough(self, hazard: Hazard) -> bool:
        # Whoever selects a strict rule by its full code wants to hear from it.
        asked_for = RULES[hazard.code].strict_only and hazard.code in self._selection.named
        return asked_for or hazard.confidence >= self._selection.confidence

    def _is_silenced(self, hazard: Hazard, cell: ParsedCell) -> bool:
        if hazard.code in self._ignored_in_file:
            return True
        # A position is dear, and most hazards are held back.
        suppressions = cell.suppressions
        return suppressions.has_directives and suppressions.silences(
            hazard.code, cell.span(hazard.node).start
        )

    def _fix(self, hazard: Hazard, cell: ParsedCell) -> Fix | None:
        from fastnan_lint.rules.fixing.registry import propose_fix  # a clean run needs no fixes

        return propose_fix(hazard, cell, self._imports)

    def _evidence(self, hazard: Hazard) -> str:
        if hazard.evidence is None:
            return ""
        cell = self._cells[hazard.evidence.module_index]
        line = cell.place(cell.span(hazard.evidence.node).start).line
        where = f"line {line}" if cell.number is None else f"cell {cell.number}, line {line}"
        return f"{hazard.evidence.cause} on {where}"
