"""A proposed fix."""

from dataclasses import dataclass

from fastnan_lint.findings import Safety
from fastnan_lint.sources.edits import Edit


@dataclass(frozen=True)
class Fix:
    safety: Safety  # "safe" keeps the mathematics; "unsafe" changes values or behaviour
    remedy: str  # what it does, which the message then advises
    edits: tuple[Edit, ...]  # to the text of the hazard's cell
    new_import: Edit | None = None  # apart, because many fixes may share it
