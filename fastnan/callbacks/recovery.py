"""Roll a Learner back, and hold its learning rate down afterwards."""

from collections.abc import Callable
from typing import Any

from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner, Recorder

from fastnan.callbacks.neighbours import find
from fastnan.callbacks.precision import LossScaling
from fastnan.guard.rollback import Checkpoints
from fastnan.guard.step_check import StepWatch
from fastnan.settings import Settings

# The schedule owns these parts of an optimizer's state, and it moves on.
_SCHEDULED = ("hypers", "param_groups")


class _LearnerState:
    """The state that a Learner keeps outside its model."""

    def __init__(self, learn: Learner, scaling: LossScaling) -> None:
        self._learn, self._scaling = learn, scaling

    def state_dict(self) -> dict[str, Any]:
        learn, scaler, non_native = self._learn, self._scaling.scaler, self._scaling.non_native
        smoothers = [recorder.smooth_loss for recorder in find(learn, Recorder)]
        return {
            "optimizer": {
                key: value for key, value in learn.opt.state_dict().items() if key not in _SCHEDULED
            },
            "scaler": scaler and scaler.state_dict(),
            "loss_scale": non_native and non_native.loss_scale,
            "smooth_losses": [smoother.value if smoother.count else None for smoother in smoothers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        learn = self._learn
        learn.opt.load_state_dict({**learn.opt.state_dict(), **state["optimizer"]})
        if self._scaling.scaler is not None:
            self._scaling.scaler.load_state_dict(state["scaler"])
        if self._scaling.non_native is not None:
            self._scaling.non_native.loss_scale = state["loss_scale"]
        # Exploded losses would dominate the reported `train_loss` for thousands of steps.
        for recorder, value in zip(find(learn, Recorder), state["smooth_losses"], strict=False):
            smoother = recorder.smooth_loss
            if smoother.count:
                value = recorder.losses[0] if value is None else value
                smoother.val = value * (1 - smoother.beta**smoother.count)


class Recovery:
    """The snapshots of one fit, and the factor that its rollbacks have put on the learning rate."""

    def __init__(self, learn: Learner, settings: Settings, watch: StepWatch, scaling: LossScaling) -> None:
        self._learn, self._lr_factor, self._watch = learn, settings.lr_factor, watch
        state = _LearnerState(learn, scaling)
        self.checkpoints = Checkpoints(watch, state, settings.snapshot_every)
        self.lr_scale = 1.0

    def roll_back(self, going_on: bool) -> str:
        """Restore the last sound snapshot, and say what was done."""
        self.checkpoints.roll_back()
        for weight in self._watch.parameters:  # accumulated gradients belong to the diverged weights
            if weight.grad is not None:
                weight.grad.detach().zero_()
        for accumulation in find(self._learn, GradientAccumulation):
            accumulation.count = 0
        done = f"restored the model and optimizer from {self.checkpoints.sound.label}"
        if not going_on:
            return done
        self.lr_scale *= self._lr_factor
        return f"{done}; the learning rate is scaled by {self.lr_scale:.3g} for the rest of the fit"

    def scale_rates(self) -> Callable[[], None]:
        """Scale the rates for one step, so that no schedule ever sees it. Returns the undo."""
        optimizer = self._learn.opt
        rates = [hypers["lr"] for hypers in optimizer.hypers]
        optimizer.set_hyper("lr", [rate * self.lr_scale for rate in rates])
        return lambda: optimizer.set_hyper("lr", rates)

    def correct_recorded_rate(self) -> None:
        """Make `Recorder.lrs` show the rate that the last batch really had."""
        for recorder in find(self._learn, Recorder):
            if recorder.lrs:
                recorder.lrs[-1] = self._learn.opt.hypers[-1]["lr"] * self.lr_scale
