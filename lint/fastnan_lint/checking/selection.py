"""Which findings the user wants."""

from dataclasses import dataclass

from fastnan_lint.catalogue import Code


@dataclass(frozen=True)
class Selection:
    """What to report in one file."""

    codes: frozenset[Code]
    strict: bool
    named: frozenset[Code]  # selected by their full code
