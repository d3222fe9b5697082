"""One guarded fit, as a list of events. The guard runs first in each."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from fastai.callback.core import CancelBatchException, CancelFitException
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner

from fastnan.callbacks import advice, items, neighbours
from fastnan.callbacks.base import RaiseAfterFit, say_beside_bar
from fastnan.callbacks.fastai_internals import unwrap_batches, wrap_batches
from fastnan.callbacks.parts import components_of, stateful_loss, watched_roots
from fastnan.callbacks.precision import LEAST_SCALE, SUSPECT_SCALE, LossScaling, leave_autocast
from fastnan.callbacks.recovery import Recovery
from fastnan.callbacks.replay import BatchReplay
from fastnan.callbacks.response import Responder
from fastnan.diagnosis.refusal import is_refusal
from fastnan.guard.policy import Policy
from fastnan.guard.step_check import Finding, Losses, Reading, StepWatch
from fastnan.history import FailedBatch, History, Samples
from fastnan.incident import Incident, NonFiniteError, Trigger
from fastnan.reporting.log import Reporter
from fastnan.settings import Settings
from fastnan.tensors.finite import as_number
from fastnan.tensors.nested import copy_to_cpu, select_rows
from fastnan.tensors.ranks import Ranks

_ANOMALY_WARNING = (
    "anomaly mode is on: it slows every step, and torch will raise at a NaN before the guard can skip it. "
    "The guard finds the line without it."
)


class GuardedFit:
    """Made at the first `before_train`, when every other callback has set up."""

    def __init__(self, learn: Learner, settings: Settings, history: History) -> None:
        self._learn, self._settings, self._history = learn, settings, history
        self._ranks = Ranks(learn.model)
        self._scaling = LossScaling(learn)
        self._lr_sweep = bool(neighbours.find(learn, LRFinder))
        self._policy = Policy(settings.action, settings.patience, settings.max_rollbacks, self._lr_sweep)
        self._reporter = Reporter(partial(say_beside_bar, learn))
        self._watch = StepWatch(watched_roots(learn), self._cleared_parameters())
        self._replay = BatchReplay(learn, settings, self._watch.devices)
        can_roll_back = settings.action == "rollback" and not self._lr_sweep
        self._recovery = Recovery(learn, settings, self._watch, self._scaling) if can_roll_back else None
        self._responder = Responder(learn, settings, self._policy, self._replay, self._recovery)

        self.skipped_in_epoch = 0
        self._dl: Any = None
        self._n_batches = 0
        self._overflowed = self._started = self._loss_exists = self._weights_are_broken = False
        self._gradients_pending = self._watch.adopt_gradients()
        self._losses: Losses | None = None
        self._reading: Reading | None = None
        self._late_events: set[str] = set()
        self._previous_loss: Any = None
        self._undo_next: list[Callable[[], None]] = []
        self._undo_after_batch: list[Callable[[], None]] = []

    def __call__(self, event_name: str) -> None:
        # Another callback may cancel any event, so undo at whichever one does come.
        while self._undo_next:
            self._undo_next.pop()()
        while self._undo_after_batch and event_name not in _REST_OF_BATCH:
            self._undo_after_batch.pop()()
        if handler := _HANDLERS.get(event_name):
            handler(self)

    def close(self) -> None:
        """Take everything of ours off the Learner, however the fit ended."""
        self("close")
        unwrap_batches(self._learn, self._run_batch)
        items.untrack(self._dl)

    def before_train(self) -> None:
        self.skipped_in_epoch = 0
        self._dl = self._learn.dl
        items.track(self._dl)
        wrap_batches(self._learn, self._run_batch)

    def before_batch(self) -> None:
        learn = self._learn
        if not learn.training:
            return
        if learn.iter == 0:
            self._n_batches = learn.n_iter
            self._policy.start_epoch(learn.n_iter)
            items.note_order(self._dl)
            # Callbacks may add layers between epochs.
            self._watch.list_parts(watched_roots(learn), self._cleared_parameters(), stateful_loss(learn))
            # Ranks may hold different callbacks, so under DDP a second check could wait for ever.
            self._late_events = neighbours.gradient_events(learn) if self._ranks.count == 1 else set()
        if not self._started:
            # Not in `before_train`: cancelling there breaks MixUp, which has yet to set up.
            self._started = True
            self._check_weights("initial_weights")
        if torch.is_anomaly_enabled():
            self._reporter.once("anomaly", lambda: _ANOMALY_WARNING)
        if self._recovery is not None:
            self._recovery.checkpoints.advance(learn.epoch, learn.iter)
        self._previous_loss, self._loss_exists = learn.loss, False
        self._watch.begin(self._gradients_pending)
        self._replay.before_callbacks()

    def _run_batch(self, run: Callable[[], None]) -> None:
        if not self._learn.training:
            return run()
        self._replay.before_forward()
        try:
            return run()
        except (RuntimeError, ValueError) as error:
            # Under DDP the other ranks are already waiting in backward, so this one cannot skip alone.
            if self._loss_exists or self._ranks.count > 1 or not is_refusal(error):
                raise
        leave_autocast(self._learn)
        return self._cancel([Finding("refused")])

    def after_loss(self) -> None:
        self._loss_exists = True
        learn = self._learn
        if not learn.training and len(learn.yb) and not math.isfinite(loss := as_number(learn.loss)):
            self._reporter.once("validation", lambda: advice.for_validation(learn, loss))

    def before_backward(self) -> None:
        learn = self._learn
        components = {
            name: part.detach().clone() for name, part in components_of(learn, self._settings).items()
        }
        self._losses = Losses(learn.loss, learn.loss_grad, components)  # before loss scaling replaces it

    def after_backward(self) -> None:
        """Decide here, ahead of every `before_step`, so accumulation, scaler and clipping see no NaN."""
        if self._losses is not None and not self._scaling.is_active:
            # Other callbacks may have added a term in their own `before_backward`.
            self._losses = Losses(self._learn.loss, self._learn.loss_grad, self._losses.components)
        self._check()
        self._gradients_pending = True

    def before_step(self) -> None:
        if "after_backward" in self._late_events:
            self._check()
        if "before_step" in self._late_events and not self._scaling.is_active:
            self._undo_next.append(neighbours.precede_step(self._learn, self._check))
        if self._recovery is not None and self._recovery.lr_scale != 1:
            self._undo_next.append(self._recovery.scale_rates())
            self._undo_after_batch.append(self._recovery.correct_recorded_rate)

    def after_step(self) -> None:
        self._gradients_pending = False

    def after_cancel_batch(self) -> None:
        self._gradients_pending = True  # cancelling bypasses `zero_grad`

    def after_batch(self) -> None:
        reading, self._reading, self._losses = self._reading, None, None
        if reading is None:
            return
        if not self._lr_sweep:
            self._history.curve.add(reading.loss, reading.grad_norm)
        if not self._overflowed:
            self._policy.healthy()
            self._reporter.healthy(self._learn.epoch, self._learn.iter)
            if self._recovery is not None:
                self._recovery.checkpoints.healthy(reading.loss)

    def after_train(self) -> None:
        learn = self._learn
        unwrap_batches(learn, self._run_batch)
        items.untrack(self._dl)
        if self._started:
            self._check_weights("weights")
        if learn.epoch == learn.n_epoch - 1 and (message := self._responder.to_last_streak()):
            self._reporter.write(message)

    def after_epoch(self) -> None:
        self._reporter.end_epoch(self._learn.epoch, self._n_batches)

    def after_fit(self) -> None:
        self.after_epoch()
        neighbours.protect_saved_models(self._learn, self._weights_are_broken)
        if self._reporter.n_incidents:
            neighbours.finish_lr_sweep(self._learn)

    def _cleared_parameters(self) -> list[torch.Tensor]:
        """The parameters whose gradients fastai clears after a step."""
        # Non-native precision optimizes float32 copies, but clears the model's own gradients too.
        extra = self._learn.model.parameters() if self._scaling.non_native else ()
        return [*(parameter for group in self._learn.opt.param_lists for parameter in group), *extra]

    def _check(self) -> None:
        if (losses := self._losses) is None:
            return
        self._reading = reading = self._watch.read(losses, self._scaling.scale(), self._ranks)
        findings = (
            self._ranks.gather(self._watch.look_closely(losses, reading.scale)) if reading.alarm else []
        )
        self._overflowed = any(findings)
        if self._overflowed:
            self._judge(findings, reading)

    def _judge(self, findings: list[Finding | None], reading: Reading) -> None:
        """Cancel the batch, unless it is an ordinary float16 overflow, which the scaler will skip."""
        only_gradients = all(finding is None or finding.trigger == "gradient" for finding in findings)
        if only_gradients and self._scaling.skips_overflow:
            if reading.scale > SUSPECT_SCALE:
                return
            if reading.scale > LEAST_SCALE:
                with self._watch.at_start():
                    fails_unscaled = self._replay.fails(LEAST_SCALE) is not False
                if not any(self._ranks.gather(fails_unscaled)):
                    return
            findings = [finding and replace(finding, trigger="loss_scale") for finding in findings]
        self._cancel(findings)

    def _cancel(self, findings: list[Finding | None]) -> None:
        learn, replay = self._learn, self._replay
        self._reading = None
        own = findings[self._ranks.own]
        prediction = None if own is not None and own.trigger == "refused" else learn.pred
        parts = (replay.batch[: replay.n_inputs], replay.batch[replay.n_inputs :], prediction)
        self._history.last_batch = FailedBatch(*copy_to_cpu(parts))
        self._watch.undo()
        learn.loss = self._previous_loss
        self._undo_after_batch.append(neighbours.mute_for_batch(learn))
        if damage := self._watch.broken_weights():  # an earlier step is at fault, not this batch
            incident = self._responder.to_weights(Finding("weights", parameters=damage))
        else:
            incident = self._responder.to_batch(findings)
            self._keep_samples(incident)
        self.skipped_in_epoch += 1
        self._conclude(incident)
        raise CancelBatchException

    def _keep_samples(self, incident: Incident) -> None:
        if incident.ranks and incident.ranks[0] != self._ranks.own:
            return
        batch, rows = self._replay.samples(incident.diagnosis)
        known = self._history.samples
        if rows or known is None or not known.at_fault:
            chosen = select_rows(batch, rows, self._replay.n_rows) if rows else batch
            self._history.samples = Samples(self._dl, copy_to_cpu(chosen), at_fault=bool(rows))

    def _check_weights(self, trigger: Trigger) -> None:
        if damage := self._watch.broken_weights():
            self._conclude(self._responder.to_weights(Finding(trigger, parameters=damage)))

    def _conclude(self, incident: Incident) -> None:
        """Record and report an incident, and end the fit if that was decided."""
        self._history.add(incident)
        if not self._lr_sweep:
            self._history.curve.add(action=incident.action)
        self._reporter.incident(incident)
        if incident.action in ("stop", "raise"):
            self._weights_are_broken = bool(self._watch.broken_weights())
            if incident.action == "raise":
                self._learn.add_cb(RaiseAfterFit(NonFiniteError(str(incident), incident)))
            raise CancelFitException


_REST_OF_BATCH = ("after_cancel_step", "after_step", "after_cancel_batch", "after_batch")
_HANDLERS: dict[str, Callable[[GuardedFit], None]] = {
    name: method for name, method in vars(GuardedFit).items() if name.startswith(("before_", "after_"))
}
