"""Parsed source in, hazards out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import libcst

from fastnan_lint.analysis.hazard import Hazard, Operation
from fastnan_lint.analysis.program import Program, Trace
from fastnan_lint.analysis.screening import may_hold_finding
from fastnan_lint.analysis.value import Step
from fastnan_lint.findings import Confidence
from fastnan_lint.rules import BY_PRECEDENCE, Rule
from fastnan_lint.rules.rule import Problem

__all__ = ["Checker", "may_hold_finding"]

_WATCHED = frozenset(name for rule in BY_PRECEDENCE for name in rule.operations)


class Checker:
    """Checks a script, or a notebook's code cells, which share one namespace."""

    def __init__(self) -> None:
        self._program = Program(_WATCHED)

    def check(self, modules: Sequence[libcst.Module]) -> list[Hazard]:
        """Return the hazards, of any confidence, that `modules` add to the earlier ones."""
        trace = self._program.extend(modules)
        operation_at = partial(_operation_at, trace)
        return [
            Hazard(
                code=rule.code,
                confidence=Confidence.LOW if rule.strict_only or problem.strict else Confidence.MEDIUM,
                node=step.node,
                statement=step.place.statement,
                module_index=step.place.module_index,
                what=problem.what,
                advice=problem.advice,
                evidence=problem.evidence,
                names=step.place.scope.names,
                operation_at=operation_at,
            )
            for rule, problem, step in _problems(trace)
        ]


def _problems(trace: Trace) -> Iterator[tuple[Rule, Problem, Step]]:
    """Yield one problem for each fault. Strict ones come last, so --strict only ever adds findings."""
    steps_named = defaultdict(list)
    for step in trace.watched:
        steps_named[step.name].append(step)
    found = [
        (rule, problem, step)
        for rule in BY_PRECEDENCE
        for name in sorted(rule.operations)
        for step in steps_named[name]
        if (problem := rule.check(step)) is not None
    ]
    claimed: set[object] = set()
    for rule, problem, step in sorted(found, key=lambda entry: entry[0].strict_only or entry[1].strict):
        at = problem.at or step
        # Two operations of one statement that fail for one reason, as in `x / n + y / n`, are one fault.
        reason = problem.evidence and (id(at.place.statement), id(problem.evidence.node))
        claims = {id(step.node), id(at.node), reason or id(at.node)}
        if claimed.isdisjoint(claims):
            yield rule, problem, at
        claimed |= claims | {id(covered.node) for covered in problem.covers}


def _operation_at(trace: Trace, node: libcst.CSTNode) -> Operation | None:
    step = trace.by_node.get(id(node))
    return Operation(step.name, tuple(step.operand_nodes), step.library, step.in_place) if step else None
