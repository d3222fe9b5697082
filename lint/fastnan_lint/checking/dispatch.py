"""Parsed source in, hazards out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import libcst

from fastnan_lint.analysis.hazard import Hazard, Operation
from fastnan_lint.analysis.interpreter.program import Program, Trace
from fastnan_lint.analysis.values.value import Step
from fastnan_lint.checking.screening import may_hold_finding
from fastnan_lint.findings import Confidence
from fastnan_lint.rules import BY_PRECEDENCE, Rule
from fastnan_lint.rules.rule import Fault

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
                confidence=Confidence.LOW if rule.strict_only or fault.strict else Confidence.MEDIUM,
                node=step.node,
                statement=step.context.statement,
                module_index=step.context.module_index,
                what=fault.what,
                advice=fault.advice,
                evidence=fault.evidence,
                names=step.context.scope.names,
                operation_at=operation_at,
            )
            for rule, fault, step in _faults(trace)
        ]


def _faults(trace: Trace) -> Iterator[tuple[Rule, Fault, Step]]:
    """Yield one fault for each fault. Strict ones come last, so --strict only ever adds findings."""
    steps_named = defaultdict(list)
    for step in trace.watched:
        steps_named[step.name].append(step)
    found = [
        (rule, fault, step)
        for rule in BY_PRECEDENCE
        for name in sorted(rule.operations)
        for step in steps_named[name]
        if (fault := rule.check(step)) is not None
    ]
    claimed: set[object] = set()
    for rule, fault, step in sorted(found, key=lambda entry: entry[0].strict_only or entry[1].strict):
        at = fault.at or step
        # Two operations of one statement that fail for one reason, as in `x / n + y / n`, are one fault.
        reason = fault.evidence and (id(at.context.statement), id(fault.evidence.node))
        claims = {id(step.node), id(at.node), reason or id(at.node)}
        if claimed.isdisjoint(claims):
            yield rule, fault, at
        claimed |= claims | {id(covered.node) for covered in fault.covers}


def _operation_at(trace: Trace, node: libcst.CSTNode) -> Operation | None:
    step = trace.by_node.get(id(node))
    return Operation(step.name, tuple(step.operand_nodes), step.library, step.in_place) if step else None
