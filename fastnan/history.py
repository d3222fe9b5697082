"""What a guard remembers, in bounded memory."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastnan.incident import Action, Incident

MAX_INCIDENTS = 1000
FIRST_INCIDENTS_KEPT = 100
MAX_POINTS = 4096


class FailedBatch(NamedTuple):
    """A failing batch on the CPU, as the model received it."""

    inputs: tuple[Any, ...]
    targets: tuple[Any, ...]
    predictions: Any  # None if the forward pass raised


class Samples(NamedTuple):
    """Rows of a failing batch on the CPU, and the loader that can decode them."""

    loader: Any
    batch: tuple[Any, ...]
    at_fault: bool  # False: the rows are unknown, and this is the whole batch


@dataclass(slots=True)
class Point:
    """One or more consecutive batches. NaN stands for "none of them was healthy"."""

    first_batch: int
    loss: float = math.nan
    grad_norm: float = math.nan
    actions: frozenset[Action] = frozenset()

    def absorb(self, later: "Point") -> None:
        """Keep the peaks, since they are what a reader looks for."""
        self.loss, self.grad_norm = _peak(self.loss, later.loss), _peak(self.grad_norm, later.grad_norm)
        self.actions |= later.actions


def _peak(first: float, second: float) -> float:
    return second if math.isnan(first) or second > first else first


class Curve:
    """Loss and gradient norm by batch. When full, it halves its resolution."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.n_batches = 0
        self.batches_per_point = 1

    def add(self, loss: float = math.nan, grad_norm: float = math.nan, action: Action | None = None) -> None:
        """Record the next batch."""
        if self.n_batches == MAX_POINTS * self.batches_per_point:
            for first, second in zip(self.points[::2], self.points[1::2], strict=True):
                first.absorb(second)
            self.points = self.points[::2]
            self.batches_per_point *= 2
        point = Point(self.n_batches, loss, grad_norm, frozenset(() if action is None else (action,)))
        if self.n_batches % self.batches_per_point:
            self.points[-1].absorb(point)
        else:
            self.points.append(point)
        self.n_batches += 1


@dataclass
class History:
    """Everything from all of a guard's fits."""

    incidents: list[Incident] = field(default_factory=list)
    n_incidents: int = 0
    curve: Curve = field(default_factory=Curve)
    last_batch: FailedBatch | None = None
    samples: Samples | None = None

    def add(self, incident: Incident) -> None:
        """Keep the first incidents, which are the diagnosed ones, and the latest."""
        if len(self.incidents) >= MAX_INCIDENTS:
            del self.incidents[FIRST_INCIDENTS_KEPT]
        self.incidents.append(incident)
        self.n_incidents += 1
