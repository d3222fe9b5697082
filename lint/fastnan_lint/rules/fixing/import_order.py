"""Which imports have not run yet at a place. The analysis sees a file's names all at once; a fix must not."""

from collections.abc import Iterator
from math import inf

import libcst as cst

from fastnan_lint.analysis.values.names import dotted_text, star_names
from fastnan_lint.sources.parsed_cell import ParsedCell


class ImportOrder:
    """The top-level imports of a script, or of a notebook's cells."""

    def __init__(self) -> None:
        self._order: dict[cst.CSTNode, int] = {}
        self._first_import: dict[str, float] = {}

    def add(self, cell: ParsedCell) -> None:
        for statement in cell.module.body:
            self._order[statement] = index = len(self._order)
            test = dotted_text(statement.test) if isinstance(statement, cst.If) else None
            runs_at = inf if "TYPE_CHECKING" in (test or "") else index
            for name in _imported_names(statement):
                self._first_import[name] = min(runs_at, self._first_import.get(name, runs_at))

    def missing_at(self, node: cst.CSTNode, cell: ParsedCell) -> set[str]:
        """Return the names that are imported only after `node`, or only for type checkers."""
        while node not in self._order:
            node = cell.parent(node)
        return {name for name, index in self._first_import.items() if index > self._order[node]}


def _imported_names(node: cst.CSTNode) -> Iterator[str]:
    match node:
        case cst.ImportFrom(names=cst.ImportStar()):
            yield from star_names(dotted_text(node.module) or "")
        case cst.Import(names=[*aliases]) | cst.ImportFrom(names=[*aliases]):
            yield from (
                (alias.evaluated_alias or alias.evaluated_name).partition(".")[0] for alias in aliases
            )
        case cst.If(body=block) | cst.Try(body=block) | cst.With(body=block):
            yield from _imported_names(block)
        case cst.IndentedBlock() | cst.SimpleStatementLine() | cst.SimpleStatementSuite():
            for statement in node.body:
                yield from _imported_names(statement)
