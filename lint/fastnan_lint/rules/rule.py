"""The shape of a rule."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import cleandoc
from typing import NamedTuple

from fastnan_lint.analysis.queries.domains import Breach, Grounds
from fastnan_lint.analysis.values.value import Evidence, Step
from fastnan_lint.analysis.wording import operand_text
from fastnan_lint.catalogue import Code


class Fault(NamedTuple):
    what: str  # what can go wrong
    evidence: Evidence | None  # why the linter thinks so
    advice: str
    strict: bool = False  # reported only with --strict
    at: Step | None = None  # the step to point at, if not the one that was checked
    covers: tuple[Step, ...] = ()  # other steps that show the same fault, and get no finding of their own


Check = Callable[[Step], Fault | None]


@dataclass(frozen=True)
class Rule:
    code: Code
    name: str
    summary: str
    explanation: str
    bad: str  # a program that misbehaves as the summary says; the tests run it
    good: str  # the same program, mended
    operations: frozenset[str]  # the names of the steps that `check` gets
    check: Check
    strict_only: bool = False


def rule(
    code: Code,
    name: str,
    operations: Collection[str],
    *,
    summary: str,
    explanation: str,
    bad: str,
    good: str,
    strict_only: bool = False,
) -> Callable[[Check], Rule]:
    """Make a rule of a check function. The texts may be indented, and the examples get their imports."""

    def build(check: Check) -> Rule:
        texts = cleandoc(explanation), _program(bad), _program(good)
        return Rule(code, name, summary, *texts, frozenset(operations), check, strict_only)

    return build


def _program(example: str) -> str:
    functional = "import torch.nn.functional as F\n" if "F." in example else ""
    return f"import torch\n{functional}\n{cleandoc(example)}\n"


def fault_from(breach: Breach, step: Step, action: str, advice: str) -> Fault:
    """Word a breach as "log of `p`, which can be 0", where `action` is "log of"."""
    verb = "can be" if breach.evidence else "nothing keeps from being"
    what = f"{action} {operand_text(step, breach.position)}, which {verb} {breach.value}"
    if breach.in_gradient:
        what += ", where the gradient is infinite"
    return Fault(what, breach.evidence, advice, strict=breach.grounds is Grounds.UNKNOWN)
