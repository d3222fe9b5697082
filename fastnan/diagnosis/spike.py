"""Explain a batch whose gradient is finite, but far outside the run's history."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from fastnan.diagnosis.causes.stored import HUGE_DATA_HINT
from fastnan.diagnosis.layout import Layout
from fastnan.diagnosis.operands import summarise
from fastnan.diagnosis.outliers import Outliers, outliers_in
from fastnan.diagnosis.record import Diagnosis
from fastnan.diagnosis.replay.pauses import inspecting
from fastnan.diagnosis.replay.replayer import Replayer, Step
from fastnan.diagnosis.rows import RowSearch
from fastnan.diagnosis.run import RunSoFar

# A healthy gradient stays within the first of these multiples of the run's recent peak.
_SURELY_ORDINARY, _NEVER_ORDINARY = 3, 10
# An experiment confirms the rows, so they need not be as far out as when nothing does.
_SUSPECT_RATIO = 10


def explain_spike(
    model: nn.Module,  # in the state that the step started from
    step: Step,
    batch: Any,
    *,
    n_inputs: int | None = None,
    also: Sequence[nn.Module] = (),
    run: RunSoFar | None = None,
    usual_norm: float,  # the run's recent peak gradient norm, in the units of this step's loss
) -> Diagnosis | None:
    """Name the rows without which the gradient is ordinary, or where it grew. None if neither is clear."""
    replayer = Replayer(model, step, batch, also, thorough=True)
    replayer.largest_norm = _SURELY_ORDINARY * usual_norm
    failure = replayer.failure(batch)
    if failure is None or failure.symptom != "huge_gradient":
        return None
    halfway = math.sqrt(failure.norm * usual_norm)
    replayer.largest_norm = max(replayer.largest_norm, min(halfway, _NEVER_ORDINARY * usual_norm))
    layout = Layout(batch, n_inputs)
    with inspecting():
        suspects = list(outliers_in(batch, layout, _SUSPECT_RATIO))
    guesses = [_rows_of(suspects), *(found.rows for found in suspects)]
    rows = RowSearch(replayer, layout, "huge_gradient").find(guesses)
    if rows and (guilty := [part for found in suspects if (part := found.within(rows))]):
        with inspecting():
            found = _of_outliers(guilty, layout)
        cause = f"{found.cause}; without {'that row' if len(rows) == 1 else 'them'} the gradient is ordinary"
        return replace(found, cause=cause, rows=rows)
    return None


def outlying_values(batch: Any, n_inputs: int | None = None) -> Diagnosis | None:
    """Name the rows that hold a value orders of magnitude from the rest of its column. Replays nothing."""
    layout = Layout(batch, n_inputs)
    with inspecting():
        found = list(outliers_in(batch, layout))
        return _of_outliers(found, layout) if found else None


def _rows_of(found: Sequence[Outliers]) -> tuple[int, ...]:
    return tuple(sorted({row for outliers in found for row in outliers.rows}))


def _of_outliers(found: Sequence[Outliers], layout: Layout) -> Diagnosis:
    first = found[0]
    return Diagnosis(
        layout.side(first.stored.path),
        "; ".join(outliers.describe(layout.side(outliers.stored.path)) for outliers in found[:3]),
        operands=(summarise(first.stored.values),),
        rows=_rows_of(found),
        hint=HUGE_DATA_HINT,
        tensor=first.stored.name,
        column_indices=first.columns,
    )
