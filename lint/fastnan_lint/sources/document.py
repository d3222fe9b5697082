"""What scripts and notebooks have in common."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from fastnan_lint.findings import Replacement
from fastnan_lint.sources.edits import Edit, MaskedText

CellNumber = int | None  # None for a script, which is one cell
CellEdits = Mapping[CellNumber, Sequence[Edit]]


class Document(Protocol):
    @property
    def cells(self) -> Mapping[CellNumber, MaskedText]:
        """The Python code, in order."""

    def edited(self, edits: CellEdits) -> bytes:
        """Return the file's bytes after edits to the original text of its cells."""

    def in_json(self, cell: CellNumber, edits: Sequence[Replacement]) -> tuple[Replacement, ...] | None:
        """Return edits to a notebook's cell as edits to its JSON. A script needs no translation: None."""
