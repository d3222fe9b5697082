"""A batch and a state of the weights, with some edges applied."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from fastnan.probing.data.fields import Fields
from fastnan.probing.edges.edge import Drift, Edge, written


@dataclass(frozen=True)
class Witness:
    """What a step is run with."""

    batch: Any
    drifts: tuple[Drift, ...] = ()

    @contextmanager
    def drifted(self) -> Iterator[None]:
        """Bind the parameters to changed copies of their values, which are never written to."""
        with ExitStack() as undo:
            for drift in self.drifts:
                undo.callback(setattr, drift.parameter, "data", drift.parameter.data)
                drift.parameter.data = drift.change(drift.parameter.data)
            yield


def witness_of(fields: Fields, edges: Sequence[Edge]) -> Witness:
    """Apply edges to the healthy batch."""
    recut = edges[0].recut if edges else None
    batch = recut() if recut else fields.rebuilt(written(edges))
    return Witness(batch, tuple(drift for edge in edges for drift in edge.drifts))
