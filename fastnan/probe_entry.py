"""`probe`, for a Learner or for any model and step."""

from typing import Any

from torch import nn

from fastnan.diagnosis.replay.replayer import Step
from fastnan.probing.course import run_probe
from fastnan.probing.report import Report
from fastnan.probing.subject import Subject


def probe(
    model: Any,  # A `torch.nn.Module`
    step: Step | None = None,  # As for `diagnose`
    batch: Any = None,  # A healthy batch
    *,
    trials: int | None = None,  # The most runs of the step for the search: 64, or up to 512 for a small step
    seed: int = 0,  # Fixes what the step draws
) -> Report:
    """From one healthy batch, find the plausible inputs that make the loss or a gradient non-finite.

    The model, its gradients and the random state are left as they were.
    """
    if trials is not None and (not isinstance(trials, int) or isinstance(trials, bool) or trials < 1):
        raise ValueError(f"trials must be a whole number of at least 1, or None, not {trials!r}")
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(step):
        raise TypeError(f"step must be a function of (model, batch), not {type(step).__name__}")
    if batch is None:
        raise TypeError("probe(model, step, batch) needs a healthy batch")
    return run_probe(Subject(model, step, seed), batch, trials)
