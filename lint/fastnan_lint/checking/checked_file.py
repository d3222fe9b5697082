"""One pass over a file's bytes: parse, analyse, and keep the hazards that the user wants to hear of."""

from collections.abc import Iterator

from fastnan_lint.checking import dispatch
from fastnan_lint.checking.checked_cells import CheckedCells, Located
from fastnan_lint.checking.selection import Selection
from fastnan_lint.findings import Finding, Place, Problem, SourceError
from fastnan_lint.sources.document import Document
from fastnan_lint.sources.files import may_be_notebook
from fastnan_lint.sources.limits import check_nesting
from fastnan_lint.sources.lines import Lines
from fastnan_lint.sources.parsed_cell import ParsedCell
from fastnan_lint.sources.parsing import check_syntax
from fastnan_lint.sources.script import Script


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
        self._checked = CheckedCells(selection)
        self.located = self._checked.extend(list(self._parse_cells()))
        self.held_back = self._checked.held_back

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

    def _finding(self, located: Located) -> Finding:
        cell, offset = located.cell, located.span.start
        file_line = self.document.file_line(cell.number, offset, cell.place(offset).line)
        return self._checked.finding(located, self.name, file_line)
