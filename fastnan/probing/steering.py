"""Steer a risky operand toward its edge by gradient, within the range of what it is computed from."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastnan.diagnosis.replay.operators import Operator
from fastnan.probing.data.fields import Field, Fields
from fastnan.probing.edges.edge import A_SAMPLES, Drift, Edge, Family, Situation, Write, plain
from fastnan.probing.subject import Subject
from fastnan.probing.surveying.risks import hazard_of
from fastnan.probing.surveying.survey import Risk
from fastnan.probing.witness import Witness, witness_of
from fastnan.tensors.nested import map_tensors
from fastnan.tensors.torch_internals import as_plain_tensors
from fastnan.tensors.values import remade

Knob = Field | nn.Parameter

_STEPS, _PATIENCE, _PROGRESS = 10, 2, 0.8
# Values are rounded to this many levels of their range. An edge that needs more digits is a coincidence.
_LEVELS = 1024


def knobs_of(risk: Risk, fields: Fields) -> list[Knob]:
    """List what can be turned to move a risk's operand."""
    if risk.hazard.margin is None or risk.site.backward:
        return []
    moved = (field for field in fields.all if field in risk.flow.fields and field.domain.kind == "real")
    return [*(setting for setting in risk.flow.settings if setting.is_floating_point()), *moved]


@dataclass
class _Reading:
    """One element's distance from the edge, and its slope along each knob."""

    element: int
    margin: float
    slopes: dict[Knob, Tensor]


class _Reached(BaseException):
    """Ends the step at the risky call, so that nothing later overwrites what the gradient needs."""


class _Catcher:
    """Takes the operand of one risky call."""

    def __init__(self, risk: Risk) -> None:
        self._risk, self._seen = risk, 0
        self.operand: Tensor | None = None

    def start(self, batch: Any) -> None:
        pass

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.name == self._risk.operator and (hazard := hazard_of(operator, args)):
            self._seen += 1
            if self._seen == self._risk.occurrence:
                self.operand = args[hazard.position]
                raise _Reached
        return operator.function(*args, **kwargs)


class Steering:
    """Newton's method on the one element of the operand that is nearest the edge."""

    def __init__(
        self, subject: Subject, fields: Fields, risk: Risk, names: Mapping[nn.Parameter, str]
    ) -> None:
        self._subject, self._fields, self._risk, self._names = subject, fields, risk, names
        self._start = {knob: _values(knob) for knob in knobs_of(risk, fields)}
        self._now = dict(self._start)

    def situation(self, may_run: Callable[[], bool]) -> Situation | None:
        """Return the nearest approach, if it is at the edge or almost. Each run asks `may_run` first."""
        element, first, least, stalls = None, math.inf, math.inf, 0
        for number in range(_STEPS):
            if not may_run() or (reading := self._read(element)) is None:
                return None
            element, first = reading.element, reading.margin if element is None else first
            if not reading.margin > 0:
                family = Family.SETTING if self._risk.flow.settings else Family.STEERED
                return Situation(family, edges) if (edges := tuple(self._edges())) else None
            stalls = 0 if reading.margin < _PROGRESS * least else stalls + 1
            least = min(least, reading.margin)
            # A double step lands on the zero of a square, and crosses that of a line.
            stride = 1 + (number + (not self._risk.hazard.is_pole)) % 2
            if stalls > _PATIENCE or not self._move(reading, stride):
                break
        return None

    def _read(self, element: int | None) -> _Reading | None:
        catcher, readings = _Catcher(self._risk), []

        def step(model: nn.Module, batch: Any) -> Tensor:
            copies = self._fields.within(batch)
            leaves = {k: remade(copies[k]).requires_grad_() if isinstance(k, Field) else k for k in self._now}
            # The step may write to its batch, which it could not do to a leaf.
            inner = {id(copies[k]): leaf.clone() for k, leaf in leaves.items() if isinstance(k, Field)}
            with suppress(_Reached):
                self._subject.step(model, map_tensors(lambda tensor: inner.get(id(tensor), tensor), batch))
            with as_plain_tensors():
                readings.append(self._measure(catcher.operand, element, leaves))
            return torch.zeros(())

        self._subject.watch(self._witness(), step, catcher)
        return readings[0] if readings else None

    def _measure(
        self, operand: Tensor | None, element: int | None, leaves: dict[Knob, Any]
    ) -> _Reading | None:
        assert self._risk.hazard.margin is not None
        if operand is None or not operand.requires_grad or operand.is_complex() or not operand.numel():
            return None
        margins = self._risk.hazard.margin(operand).flatten()
        if element is None:  # those that are on the edge already have done no harm
            element = int(margins.detach().where(margins > 0, math.inf).argmin())
        found = torch.autograd.grad(margins[element], list(leaves.values()), allow_unused=True)
        slopes = {
            knob: slope.as_subclass(Tensor).cpu().double().nan_to_num(0, 0, 0)
            for knob, slope in zip(leaves, found, strict=True)
            if slope is not None
        }
        return _Reading(element, margins[element].item(), slopes)

    def _move(self, reading: _Reading, stride: int) -> bool:
        """Take one step. False if nothing could move."""
        free = {}
        for knob, slope in reading.slopes.items():
            (low, high), now = _range(knob), self._now[knob]
            is_blocked = ((now <= low) & (slope > 0)) | ((now >= high) & (slope < 0)) | ~now.isfinite()
            free[knob] = slope.masked_fill(is_blocked, 0) * (high - low)
        if not (total := sum(float(slope.square().sum()) for slope in free.values())) > 0:
            return False
        moved = dict(self._now)
        for knob, slope in free.items():
            (low, high), now = _range(knob), self._now[knob]
            grid = 2.0 ** math.floor(math.log2((high - low) / _LEVELS))
            change = stride * reading.margin * (high - low) * slope / total
            aim = (((now - change) / grid).round() * grid).clamp(low, high)
            moved[knob] = _kept_in_domain(
                knob, torch.where(change.abs() > grid / 4, aim.to(now.dtype), now), now
            )
        if not self._fields.keeps_order({k: v for k, v in moved.items() if isinstance(k, Field)}):
            return False
        has_moved = any(_differs(moved[knob], now).any() for knob, now in self._now.items())
        self._now = moved
        return has_moved

    def _witness(self) -> Witness:
        return witness_of(self._fields, list(self._edges()))

    def _edges(self) -> Iterator[Edge]:
        for knob, now in self._now.items():
            if not (changed := _differs(now, self._start[knob])).any():
                continue
            if isinstance(knob, Field):
                yield _edge_of_data(knob, knob.by_row(now), knob.by_row(changed))
            else:
                name = f"the parameter {self._names[knob]}" if knob in self._names else "a parameter"
                drift = Drift(knob, now.to)
                yield Edge(f"{name} drifts to {plain(float(now[changed][0]))}", drifts=(drift,))


def _edge_of_data(field: Field, values: Tensor, changed: Tensor) -> Edge:
    rows = _changed_rows(changed)
    is_one = len(rows) == 1 and field.has_rows
    subject = f"{A_SAMPLES}{field.name}" if is_one else f"the {field.name}"
    how = (
        f"holds a {plain(float(values[changed]))}"
        if changed.sum() == 1
        else "takes certain values in its range"
    )
    write = Write(field, rows, values[rows])
    return Edge(f"{subject} {how}", (write,), rows=tuple(rows.tolist()) if field.has_rows else ())


def _values(knob: Knob) -> Tensor:
    return knob.stored if isinstance(knob, Field) else knob.detach().cpu()


def _range(knob: Knob) -> tuple[float, float]:
    if isinstance(knob, Field):
        return knob.domain.range
    # Training moves a parameter by about its own size, or by about 1.
    reach = max(1.0, 2 * float(knob.detach().nan_to_num(0, 0, 0).abs().max()))
    return -reach, reach


def _kept_in_domain(knob: Knob, values: Tensor, before: Tensor) -> Tensor:
    if not isinstance(knob, Field) or not len(rows := _changed_rows(knob.by_row(_differs(values, before)))):
        return values
    projected = knob.domain.project(knob.by_row(values)[rows])
    if not knob.domain.allows(projected, knob.values[rows]):
        return before
    knob.by_row(values)[rows] = projected
    return values


def _differs(values: Tensor, before: Tensor) -> Tensor:
    return (values != before) & ~before.isnan()


def _changed_rows(changed: Tensor) -> Tensor:
    return changed.reshape(len(changed), -1).any(1).nonzero().flatten()
