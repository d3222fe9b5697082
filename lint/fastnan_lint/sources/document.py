"""What scripts and notebooks have in common."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from fastnan_lint.sources.edits import Edit, MaskedText

CellNumber = int | None  # None for a script, which is one cell
CellEdits = Mapping[CellNumber, Sequence[Edit]]


class Document(Protocol):
    @property
    def cells(self) -> Mapping[CellNumber, MaskedText]:
        """The Python code, in order."""

    def edited(self, edits: CellEdits) -> bytes:
        """Return the file's bytes after edits to the original text of its cells."""

    def file_line(self, cell: CellNumber, offset: int, line: int) -> int:
        """Return the line of the file that holds an offset, which is on `line` of its cell."""
