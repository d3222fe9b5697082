"""The shape of a rule."""

from __future__ import annotations

from dataclasses import dataclass

from fastnan_lint.catalogue import Code


@dataclass(frozen=True)
class Rule:
    code: Code
    name: str
    summary: str
    explanation: str
    bad: str
    good: str
    strict_only: bool = False
