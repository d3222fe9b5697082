"""Which findings the user wants."""

from dataclasses import dataclass

from fastnan_lint.catalogue import Code
from fastnan_lint.findings import Confidence


@dataclass(frozen=True)
class Selection:
    """What to report in one file."""

    codes: frozenset[Code] = frozenset(Code)
    confidence: Confidence = Confidence.MEDIUM  # the least
    named: frozenset[Code] = frozenset()  # selected by their full code
