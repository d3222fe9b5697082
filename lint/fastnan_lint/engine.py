"""Parsed source in, hazards out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import libcst

from fastnan_lint.analysis.hazard import Hazard, Operation

__all__ = ["Hazard", "Operation", "check", "may_hold_finding"]


def may_hold_finding(text: str) -> bool:
    """Tell cheaply whether `text` needs analysing. False is a promise that it has no finding."""
    return bool(text)


def check(
    modules: Sequence[libcst.Module], *, strict: bool, line_of: Callable[[libcst.CSTNode], str]
) -> list[Hazard]:
    """Return the hazards of a script, or of a notebook's code cells, which share one namespace."""
    return []
