"""Keep a sound copy of the training state on the CPU, to go back to after divergence."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, Protocol

import torch
from torch.nn.parameter import is_lazy

from fastnan.guard.step_check import StepWatch
from fastnan.tensors.nested import copy_to_cpu, map_tensors, tensors_in
from fastnan.tensors.snapshot import Snapshot


class TrainerState(Protocol):
    """What a training loop keeps outside the model: optimizer, scaler and the like."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Checkpoint:
    """Weights, buffers and trainer state at one batch."""

    def __init__(self, watch: StepWatch, trainer: TrainerState, label: str) -> None:
        self.label = label
        self._trainer = trainer
        self._weights = [(weight, copy_to_cpu(weight)) for weight in watch.parameters if not is_lazy(weight)]
        self.unbuilt = [weight for weight in watch.parameters if is_lazy(weight)]
        self._modules = watch.modules
        self._snapshot = Snapshot(watch.modules, device="cpu")
        state = trainer.state_dict()
        self._state = copy_to_cpu(state)
        self._devices = [tensor.device for tensor in tensors_in(state)]

    def restore(self) -> None:
        """Put it all back. May be called many times."""
        for weight, saved in self._weights:
            weight.data.copy_(saved)
        modes = {module: module.training for module in self._modules.names}  # these belong to the loop
        self._snapshot.restore()
        for module, training in modes.items():
            module.training = training
        devices = iter(self._devices)
        with torch.no_grad():
            self._trainer.load_state_dict(map_tensors(lambda t: t.to(next(devices), copy=True), self._state))


class Checkpoints:
    """At most two: a sound one, and a candidate that training has yet to vouch for.

    Weights explode for many steps before they turn NaN. So a candidate becomes sound only if the loss stays
    near its best for a whole interval after it.
    """

    def __init__(self, watch: StepWatch, trainer: TrainerState, interval: int) -> None:
        self._parts = (watch, trainer)
        self._interval = interval
        self.sound = Checkpoint(*self._parts, label="the start of the fit")
        self._candidate: Checkpoint | None = None
        self._losses: list[float] = []
        self._first_loss: float | None = None
        self._best_loss, self._last_loss = float("inf"), 0.0

    def healthy(self, loss: float) -> None:
        """Note one healthy step."""
        if self._first_loss is None:
            self._first_loss = self._best_loss = loss
        self._losses.append(loss)
        self._last_loss = loss

    def last_loss_is_calm(self) -> bool:
        """Was the latest healthy step's loss near the best?"""
        return self._is_calm(self._last_loss)

    def advance(self, epoch: int, batch: int) -> None:
        """Between steps: if an interval has passed, judge the candidate and take the next."""
        if not all(map(is_lazy, self.sound.unbuilt)):  # lazy layers had no weights to save until now
            self.sound = Checkpoint(*self._parts, label=f"batch {batch} of epoch {epoch}")
        if len(self._losses) < self._interval:
            return
        quarter = max(self._interval // 4, 1)
        early, late = median(self._losses[:quarter]), median(self._losses[-quarter:])
        self._best_loss = min(self._best_loss, late)
        if self._candidate is not None and self._is_calm(early) and self._is_calm(late):
            self.sound = self._candidate
        self._forget_candidate()  # first, so that three never exist
        if self._is_calm(late):
            self._candidate = Checkpoint(*self._parts, label=f"batch {batch} of epoch {epoch}")

    def roll_back(self) -> None:
        """Go back to the sound checkpoint."""
        self._forget_candidate()
        self.sound.restore()

    @contextmanager
    def visiting_sound(self) -> Iterator[None]:
        """Go back for a moment. The present state takes the candidate's place."""
        self._forget_candidate()
        present = Checkpoint(*self._parts, label="now")
        self.sound.restore()
        try:
            yield
        finally:
            present.restore()

    def _forget_candidate(self) -> None:
        self._candidate = None
        self._losses.clear()

    def _is_calm(self, loss: float) -> bool:
        """Within twice the best loss, or, for a best near zero, keeping half of the progress made."""
        progress = (self._first_loss or 0.0) - self._best_loss
        return loss <= self._best_loss + max(abs(self._best_loss), progress / 2)
