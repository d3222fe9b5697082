"""Parsed source in, hazards out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import libcst

from fastnan_lint.analysis.hazard import Hazard, Operation
from fastnan_lint.analysis.program import Trace, interpret
from fastnan_lint.analysis.screening import may_hold_finding
from fastnan_lint.analysis.value import Step
from fastnan_lint.rules import BY_PRECEDENCE, Rule
from fastnan_lint.rules.rule import Problem

__all__ = ["check", "may_hold_finding"]

_WATCHED = frozenset(name for rule in BY_PRECEDENCE for name in rule.operations)


def check(
    modules: Sequence[libcst.Module], *, strict: bool, line_of: Callable[[libcst.CSTNode], str]
) -> list[Hazard]:
    """Return the hazards of a script, or of a notebook's code cells, which share one namespace."""
    trace = interpret(modules, _WATCHED)
    operation_at = partial(_operation_at, trace)
    hazards = []
    for rule, problem, step in _problems(trace, strict):
        evidence = problem.evidence and f"{problem.evidence.cause} on {line_of(problem.evidence.node)}"
        why = f" ({evidence})" if evidence else ""
        hazards.append(
            Hazard(
                code=rule.code,
                node=step.node,
                statement=step.place.statement,
                module_index=step.place.module_index,
                message=f"{problem.what}{why}; {problem.advice}",
                advice=problem.advice,
                evidence=evidence or "",
                names=step.place.scope.names,
                operation_at=operation_at,
            )
        )
    return hazards


def _problems(trace: Trace, strict: bool) -> Iterator[tuple[Rule, Problem, Step]]:
    """Yield one problem for each fault. Strict ones come last, so --strict only ever adds findings."""
    steps_named = defaultdict(list)
    for step in trace.watched:
        steps_named[step.name].append(step)
    found = [
        (rule, problem, step)
        for rule in BY_PRECEDENCE
        if strict or not rule.strict_only
        for name in sorted(rule.operations)
        for step in steps_named[name]
        if (problem := rule.check(step)) is not None and (strict or not problem.strict)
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
