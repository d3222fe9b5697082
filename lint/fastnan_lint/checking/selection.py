"""Which findings the user wants."""

from dataclasses import dataclass

from fastnan_lint.catalogue import Code
from fastnan_lint.findings import Confidence, Signature


@dataclass(frozen=True)
class Selection:
    """What to report in one file."""

    codes: frozenset[Code] = frozenset(Code)
    confidence: Confidence = Confidence.MEDIUM  # the least
    named: frozenset[Code] = frozenset()  # selected by their full code
    known: tuple[Signature, ...] | None = None  # the file's entries in its baseline, if it has one
    report_unused_ignores: bool = False
