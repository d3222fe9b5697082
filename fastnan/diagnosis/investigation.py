"""The course of a diagnosis: replay, trace, explain."""

import traceback
from collections.abc import Sequence
from typing import Any

from torch import nn

from fastnan.diagnosis.findings import Findings, Trace
from fastnan.diagnosis.layout import Layout
from fastnan.diagnosis.record import Diagnosis
from fastnan.diagnosis.refusal import refusal_behind
from fastnan.diagnosis.replay.replayer import Failure, Replayer, Step
from fastnan.diagnosis.run import RunSoFar
from fastnan.diagnosis.tracing.growth import GrowthTracer
from fastnan.diagnosis.tracing.provenance import Tracer
from fastnan.diagnosis.tracing.source import Line, Owner, owner


def diagnose(
    model: nn.Module,  # in the state that the failing step started from; may be compiled or wrapped in DDP
    step: Step,  # `step(model, batch)` returns a loss, a dict of losses, or predictions; no `backward()`
    batch: Any,  # tensors, in any nesting of tuples, lists and dicts
) -> Diagnosis | None:
    """Name the line, cause and rows behind a step's NaN. None if its loss and gradients are finite."""
    return investigate(model, step, batch)


def investigate(
    model: nn.Module,
    step: Step,
    batch: Any,
    *,
    n_inputs: int | None = None,  # how many of the batch's first entries are inputs; guessed if None
    also: Sequence[nn.Module] = (),  # further modules whose state and parameters count
    thorough: bool = False,  # also explain a spoiled buffer, or a gradient whose square overflows
    with_rows: bool = True,  # finding the rows takes further replays
    run: RunSoFar | None = None,  # what the guard knows of the fit
    backward: bool = True,  # False for a validation loss or a metric: only the value counts
) -> Diagnosis | None:
    """Diagnose a step, and leave everything as it was. None means that it did not fail."""
    replayer = _replayer(model, step, batch, also, thorough, backward)
    trace = _trace(replayer)
    return Findings(replayer, Layout(batch, n_inputs), trace).diagnosis(with_rows) if trace else None


def fails(model: nn.Module, step: Step, batch: Any, *, also: Sequence[nn.Module] = ()) -> bool:
    """Tell whether the loss or a gradient is non-finite, or the step refuses a NaN."""
    replayer = _replayer(model, step, batch, also, thorough=False)
    failure = replayer.failure(batch)
    return failure is not None and (failure.error is None or follow(replayer, failure) is not None)


def _replayer(
    model: nn.Module, step: Step, batch: Any, also: Sequence[nn.Module], thorough: bool, backward: bool = True
) -> Replayer:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(step):
        raise TypeError(f"step must be a function of (model, batch), not {type(step).__name__}")
    return Replayer(model, step, batch, also, thorough, backward)


def _trace(replayer: Replayer) -> Trace | None:
    # A plain replay goes first. It fills the step's caches, so that later replays all make the same calls.
    failure = replayer.failure(replayer.batch)
    return follow(replayer, failure) if failure else None


def follow(replayer: Replayer, expected: Failure) -> Trace | None:
    """Replay under a tracer. An error that no bad value caused is raised."""
    is_huge = expected.symptom == "huge_gradient"
    tracer = GrowthTracer(replayer.paths) if is_huge else Tracer(replayer.paths)
    with replayer.replay(replayer.batch, tracer) as failure:
        if failure and failure.error:
            trace = _refused(failure.error, tracer) if isinstance(tracer, Tracer) else None
            if trace is None:
                raise expected.error or failure.error
            return trace
        if expected.error and not failure:
            raise expected.error
        origin = failure and tracer.origin_of(failure.tensors)
        return Trace(failure.symptom, origin) if failure and origin else None


def _refused(error: Exception, tracer: Tracer) -> Trace | None:
    lines = [
        Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)
    ]
    line = next((line for line in reversed(lines) if owner(line.file) is not Owner.FRAMEWORK), None)
    if tracer.refused and (tracer.refused[0].line == line or tracer.refused[0].backward):
        return Trace("error", tracer.refused[1], line)
    if (refusal := refusal_behind(error)) is None:
        return None
    origin = tracer.origin_of(refusal.tensors[:1]) or (tracer.tested[1] if tracer.tested else None)
    return Trace("error", origin, line) if origin else None
