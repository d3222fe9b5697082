"""Checking a notebook while it runs, one cell at a time."""

from fastnan_lint.checking.checked_cells import CheckedCells
from fastnan_lint.checking.selection import Selection
from fastnan_lint.findings import Finding
from fastnan_lint.sources.limits import check_code_size, check_nesting
from fastnan_lint.sources.magics import mask_magics
from fastnan_lint.sources.outline import Home
from fastnan_lint.sources.parsed_cell import ParsedCell


class Session:
    """Keeps what the earlier cells defined, so that a cell costs the same however many came before."""

    def __init__(self, name: str, selection: Selection, home: Home | None = None) -> None:
        self._name = name
        self._checked = CheckedCells(selection, home)

    def check(self, number: int, source: str) -> list[Finding]:
        """Return the findings that the cell adds. An unreadable one raises `SourceError`, and is forgotten.

        A finding can lie in an earlier cell, in a function that this one calls, and so can come again.
        """
        check_code_size(len(source))
        masked = mask_magics(source)
        if masked is None:
            return []
        check_nesting(masked.text)
        found = self._checked.extend([ParsedCell(number, masked)])
        return [self._checked.finding(located, self._name) for located in found]
