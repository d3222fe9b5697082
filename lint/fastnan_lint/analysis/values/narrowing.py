"""What a test or a mask shows about the values in it.

It reads the steps that made the condition, not its syntax, so a condition kept in a variable counts too.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from fastnan_lint.analysis.values import interval
from fastnan_lint.analysis.values.interval import (
    AT_LEAST_ONE,
    NONZERO,
    POSITIVE,
    Interval,
    between,
    exactly,
    meet,
)
from fastnan_lint.analysis.values.precision import step_inside
from fastnan_lint.analysis.values.state import State
from fastnan_lint.analysis.values.value import NONE, Items, Kind, Source, Step, Value

OPPOSITE = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
# These are not 0 only if some element of their operand is not.
TOTALS = frozenset({"sum", "mean", "norm", "amax", "count_nonzero"})
_DEEPEST = 6
_WIDEST_PART = 4  # a longer `and` or `or` is read only near the top of a condition, which bounds the work

Found = Iterator[tuple[int, Interval]]


def facts_if(condition: Value, truth: bool, state: State) -> dict[int, Interval]:
    """Return the ranges that hold where `condition` has the given truth."""
    facts: dict[int, Interval] = {}
    for key, bounds in _implied(condition, truth, state, _DEEPEST):
        facts[key] = meet(facts.get(key, bounds), bounds) or bounds
    return facts


def totals_tested(condition: Value, state: State) -> dict[int, Interval]:
    """Mark each tensor whose total an `and` or `or` compares with 0, whichever way that comes out."""
    whole = condition.made_by("and", "or")
    tests = (
        part.made_by("eq", "ne", "gt", "isclose") for part in (whole.args[:_WIDEST_PART] if whole else ())
    )
    totals = (test.args[0].made_by(*TOTALS) for test in tests if test and test.args[1].range.constant == 0)
    return {tested_key(total.args[0], state): interval.ANY for total in totals if total}


def tested_key(value: Value, state: State) -> int:
    return state.key("total tested", value.key)


def known_truth(condition: Value) -> bool | None:
    """Return the outcome of a test on constants, and None for any other test."""
    if condition.ref is NONE.ref:
        return False
    if condition.kind is Kind.SCALAR and condition.range.constant is not None:
        return bool(condition.range.constant)
    return None


def nonzero_count_key(value_key: int, state: State) -> int:
    """Return the key under which facts count a value's true elements."""
    return state.key("nonzero count", value_key)


def size_key(value: Value, state: State) -> int:
    """Return the key under which facts count a value's elements. A selection is as long as its mask says."""
    return nonzero_count_key(value.selection, state) if value.selection else state.key("size", value.key)


def _implied(condition: Value, truth: bool, state: State, depth: int) -> Found:
    if truth and condition.selection and condition.kind is Kind.OTHER:  # `if kept:` on a filtered list
        yield size_key(condition, state), AT_LEAST_ONE
    if isinstance(condition.ref, Items):  # an index such as `x[mask, 0]`
        for part in condition.ref.values:
            if part.dtype == "bool" and depth:
                yield from _implied(part, truth, state, depth - 1)
        return
    if truth and condition.kind is not Kind.OTHER:
        yield from _bounded(condition, NONZERO, state, depth)
    step = condition.step
    if step is None or not depth or (len(step.args) > _WIDEST_PART and depth < _DEEPEST - 1):
        return
    if step.name == "not":
        yield from _implied(step.args[0], not truth, state, depth - 1)
    elif step.name == ("and" if truth else "or") or step.name in ("nonzero", "all" if truth else "any"):
        for part in step.args if step.name in ("and", "or") else step.args[:1]:
            yield from _implied(part, truth, state, depth - 1)
    elif step.name in ("any", "all"):
        yield from _some_element(step, truth, state)
    elif step.name == "isclose" and not truth:
        yield from _compared("ne", step.args[0], step.args[1], state, depth)
    elif step.name in OPPOSITE:
        yield from _compared(
            step.name if truth else OPPOSITE[step.name], step.args[0], step.args[1], state, depth
        )


def _some_element(step: Step, truth: bool, state: State) -> Found:
    """`mask.any()` holds, or `(x == 0).all()` does not."""
    operand = step.args[0]
    if truth:
        yield nonzero_count_key(operand.key, state), AT_LEAST_ONE
    else:
        yield nonzero_count_key(state.key("not", operand.key), state), AT_LEAST_ONE
    test = operand.made_by(*(("gt", "ne") if truth else ("eq", "le")))
    if test is not None and test.args[1].range.constant == 0:
        yield nonzero_count_key(test.args[0].key, state), AT_LEAST_ONE


def _compared(relation: str, a: Value, b: Value, state: State, depth: int) -> Found:
    for left, name, right in ((a, relation, b), (b, _MIRRORED[relation], a)):
        if left.range.constant is not None and right.range.constant is None:
            continue
        bounds = _satisfying(name, right)
        if bounds is not None:
            yield from _bounded(left, bounds, state, depth)
        gap = _satisfying(name, Value(range=exactly(0)))
        if gap is not None:
            yield state.key("sub", left.key, right.key), gap
            if name == "ne":  # a range that is not empty has a spread
                yield from _spread(left, right, state)


def _spread(a: Value, b: Value, state: State) -> Found:
    top = a.made_by("amax")
    if top is not None and b.made_by("amin"):
        yield state.key("std", top.args[0].key), POSITIVE


def _satisfying(relation: str, limit: Value) -> Interval | None:
    """Return the numbers that stand in `relation` to `limit`."""
    lo, hi = limit.range.lo, limit.range.hi
    if relation == "eq":
        return limit.range
    if relation == "ne":
        return NONZERO if limit.range.constant == 0 else None
    if relation in ("gt", "ge"):
        if lo == -inf:  # a threshold that the source does not give is trusted to be a positive one
            return POSITIVE if limit.source is not Source.DATA or limit.step is None else None
        if relation == "ge":
            return between(lo, inf, zero=lo < 0 or limit.range.zero)
        return between(step_inside(lo, 1), inf, zero=lo < 0)
    if relation == "le":
        return between(-inf, hi, zero=hi > 0 or limit.range.zero)
    return between(-inf, step_inside(hi, -1), zero=hi > 0)


def _bounded(value: Value, bounds: Interval, state: State, depth: int) -> Found:
    """Yield that `value` lies in `bounds`, and what follows for the values that it was made from."""
    yield value.key, bounds
    step = value.step
    if step is None or not depth or not step.args:
        return
    operand, name = step.args[0], step.name
    if name == "size":
        yield size_key(operand, state), meet(bounds, between(0 if bounds.zero else 1, inf)) or bounds
    elif name == "abs":
        yield from _bounded(operand, between(-bounds.hi, bounds.hi, zero=bounds.zero), state, depth - 1)
    elif name == "amin" and bounds.lo > -inf:
        yield from _bounded(operand, between(bounds.lo, inf, zero=bounds.zero), state, depth - 1)
    elif name == "amin" and not bounds.zero:  # whoever tests the minimum for 0 knows that nothing is below
        yield from _bounded(operand, POSITIVE if operand.range.lo >= 0 else NONZERO, state, depth - 1)
    elif name == "amax" and bounds.hi < inf:
        yield from _bounded(operand, between(-inf, bounds.hi, zero=bounds.zero), state, depth - 1)
    elif name in ("sqrt", "pow", "mul") and not bounds.zero:
        for factor in step.args[: 2 if name == "mul" else 1]:
            yield from _bounded(factor, NONZERO, state, depth - 1)
    elif name in ("add", "sub") and step.args[1].range.constant is not None and bounds != NONZERO:
        shift = step.args[1].range
        unshifted = interval.add(bounds, interval.negate(shift) if name == "add" else shift)
        yield from _bounded(operand, unshifted, state, depth - 1)
    if name in TOTALS and not bounds.zero:
        found = between(max(bounds.lo, 1) if name in ("sum", "count_nonzero") else 1, inf)
        yield nonzero_count_key(operand.key, state), found
        if (inner := operand.made_by("abs")) is not None:
            yield nonzero_count_key(inner.args[0].key, state), found
    elif name in TOTALS and operand.dtype == "bool" and bounds.hi <= 0:  # `(x == 0).sum() == 0`
        yield from _implied(operand, False, state, depth - 1)
