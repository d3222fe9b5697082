"""One pass over a file's bytes: parse, analyse, and keep the hazards that the user wants to hear of."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import libcst as cst

from fastnan_lint.analysis.hazard import Hazard
from fastnan_lint.checking import dispatch
from fastnan_lint.checking.selection import Selection
from fastnan_lint.findings import Finding, Place, Problem, SourceError
from fastnan_lint.rules import RULES
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.sources.document import Document
from fastnan_lint.sources.files import may_be_notebook
from fastnan_lint.sources.limits import check_nesting
from fastnan_lint.sources.lines import Lines
from fastnan_lint.sources.parsed_cell import ParsedCell
from fastnan_lint.sources.parsing import check_syntax
from fastnan_lint.sources.positions import Span
from fastnan_lint.sources.script import Script


class Located(NamedTuple):
    """A hazard, where it is, and its automatic fix."""

    hazard: Hazard
    cell: ParsedCell
    span: Span
    fix: Fix | None


def _read_document(name: str, data: bytes) -> Document:
    if may_be_notebook(name, data):
        from fastnan_lint.sources.notebook import Notebook

        return Notebook(data)
    return Script(data)


class CheckedFile:
    """Raises `SourceError` if `data` cannot be read at all. A cell that fails only adds to `problems`."""

    def __init__(self, name: str, data: bytes, selection: Selection) -> None:
        self.name, self.data, self.selection = name, data, selection
        self.document = _read_document(name, data)
        self.problems: list[Problem] = []
        self._cells = list(self._parse_cells())
        self.located = self._locate() if self._cells else []

    def findings(self) -> list[Finding]:
        return [self._finding(located) for located in self.located]

    def _parse_cells(self) -> Iterator[ParsedCell]:
        """Check the syntax of every cell, and yield their trees if the file needs analysing."""
        cells = self.document.cells
        needs_trees = dispatch.may_hold_finding("\n".join(source.text for source in cells.values()))
        for number, source in cells.items():
            try:
                check_nesting(source.text)
                if needs_trees:
                    yield ParsedCell(number, source)
                else:
                    check_syntax(source.text)
            except SourceError as error:
                offset = source.original_offset(error.offset or 0)
                place = Place(number, *Lines(source.original).position(offset))
                self.problems.append(Problem(self.name, str(error), place))

    def _hazards(self) -> list[Hazard]:
        modules, selection = [cell.module for cell in self._cells], self.selection
        hazards = dispatch.check(modules, strict=selection.strict, line_of=self._line_of)
        # Whoever selects a strict rule by its full code wants to hear from it.
        asked_for = {code for code, rule in RULES.items() if rule.strict_only and code in selection.named}
        if asked_for and not selection.strict:
            in_strict = dispatch.check(modules, strict=True, line_of=self._line_of)
            hazards += [hazard for hazard in in_strict if hazard.code in asked_for]
        return [hazard for hazard in hazards if hazard.code in selection.codes]

    def _locate(self) -> list[Located]:
        hazards = self._hazards()
        if not hazards:
            return []
        # Imported late, because a clean run needs no fixes.
        from fastnan_lint.rules.fixing.import_order import ImportOrder
        from fastnan_lint.rules.fixing.registry import propose_fix

        imports = ImportOrder(self._cells)
        ignored_in_file = {code for cell in self._cells for code in cell.suppressions.ignored_in_file()}
        found = {}
        for hazard in hazards:
            cell = self._cells[hazard.module_index]
            span = cell.span(hazard.node)
            if hazard.code not in ignored_in_file and not cell.suppressions.silences(hazard.code, span.start):
                located = Located(hazard, cell, span, propose_fix(hazard, cell, imports))
                found[hazard.module_index, span.start, hazard.code, span.end] = located
        return [found[key] for key in sorted(found)]

    @cached_property
    def _cell_of(self) -> dict[cst.CSTNode, ParsedCell]:
        return {node: cell for cell in self._cells for node in cell.nodes()}

    def _line_of(self, node: cst.CSTNode) -> str:
        cell = self._cells[0] if len(self._cells) == 1 else self._cell_of[node]
        line = cell.place(cell.span(node).start).line
        return f"line {line}" if cell.number is None else f"cell {cell.number}, line {line}"

    def _finding(self, located: Located) -> Finding:
        hazard, cell, span = located.hazard, located.cell, located.span
        start = cell.place(span.start)
        return Finding(
            path=self.name,
            start=start,
            end=cell.place(span.end),
            file_line=self.document.file_line(cell.number, span.start, start.line),
            code=hazard.code,
            message=hazard.message,
            evidence=hazard.evidence,
            advice=hazard.advice,
            fixable=located.fix.safety if located.fix else None,
            source_line=cell.lines.text(start.line),
        )
