"""Watch validation: name a non-finite loss or metric, and find its line. Nothing is dropped."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastnan.diagnosis.refusal import is_refusal
from fastnan.diagnosis.replay.replayer import Step
from fastnan.guard.examiner import Answer, Examiner
from fastnan.guard.journal import noting
from fastnan.guard.kept_batch import KeptBatch
from fastnan.guard.response import Fit, Responder
from fastnan.guard.step_check import Finding
from fastnan.incident import Incident, Trigger
from fastnan.reporting import advice
from fastnan.tensors import finite
from fastnan.tensors.torch_internals import as_plain_tensors
from fastnan.tensors.values import stored_values

_SHARDED = "no diagnosis: under FSDP2 one rank cannot replay a validation batch alone"
_LEFT_OUT = "the batch raised an error over a bad value, so the metrics leave it out"


class _Sighting(NamedTuple):
    """The first batch of one pass in which one value was non-finite."""

    value: float
    batch: int = -1
    answer: Answer = Answer()
    symptoms: Hashable = None
    was_replayed: bool = False


def is_loss(name: str) -> bool:
    """Tell a loss from a metric, as the trainers' own trackers do."""
    return "loss" in name.lower()


class ValidationWatch:
    """Each rank looks at its own batches, and the ranks meet once, when the pass is over."""

    def __init__(self, fit: Fit, responder: Responder) -> None:
        self._fit, self._responder = fit, responder
        self._kept = KeptBatch(fit.model.devices, bool(fit.settings.diagnose), fit.loop.n_loaded)
        self._examiner = Examiner(
            fit.loop, self._kept, fit.run, bool(fit.settings.diagnose), is_sharded=False
        )
        self._sightings: dict[str, _Sighting] = {}
        self._number = 0
        self._showings: dict[Hashable, int] = {}

    def begin_batch(self, number: int, batch: Any, n_inputs: int | None = None) -> None:
        """Call just before the forward pass."""
        self._number = self._fit.loop.batch_number = number
        self._fit.model.keep_state()
        self._kept.keep(batch, n_inputs)

    def check(self, values: Mapping[str, Any], step_for: Callable[[str], Step]) -> None:
        """Look at a batch's loss and metrics, with one sync. `step_for(name)` computes that one again."""
        self._kept.was_overwritten()
        with torch.no_grad(), as_plain_tensors():
            tensors = {
                name: torch.as_tensor(x) for name, x in values.items() if isinstance(x, Tensor | float)
            }
            sums = finite.read([stored_values(t).float().sum() for t in tensors.values()])
        bad = [name for name, total in zip(tensors, sums, strict=True) if not math.isfinite(total)]
        bad = [name for name in bad if any(finite.count_nonfinite(tensors[name]))]
        # Metrics are bound to fail along with the loss.
        for name in list(filter(is_loss, bad))[:1] or bad:
            self._sight(name, finite.as_number(tensors[name]), step_for(name))

    def raised(self, error: BaseException, step: Step) -> bool:
        """Say whether validation can go on without this batch, which one rank cannot do alone."""
        if not isinstance(error, Exception) or self._fit.ranks.count > 1 or not is_refusal(error):
            return False
        self._sight("loss", math.nan, step, _LEFT_OUT)
        return True

    def end(
        self,
        metrics: Mapping[str, Any],  # of the whole pass, by the names that trackers know
        explain: Callable[[str], Answer] = lambda name: Answer(),  # for one that no batch showed
        together: bool = True,  # False where other ranks may not be validating
    ) -> Incident | None:
        """Report what the pass found, and return an incident if the fit is to end."""
        numbers = {name: x for name, x in metrics.items() if isinstance(x, float) or _is_scalar(x)}
        values = dict(zip(numbers, finite.read([torch.as_tensor(x) for x in numbers.values()]), strict=True))
        bad = {name: value for name, value in values.items() if not math.isfinite(value)}
        own, self._sightings = self._sightings, {}
        if not any(map(is_loss, own)):
            for name in [name for name in bad if not any(name.endswith(seen) for seen in own)]:
                is_due = self._is_due(name) and not is_loss(name)
                own[name] = _Sighting(bad[name], -1, explain(name) if is_due else Answer(), name, is_due)
        ranks = self._fit.ranks
        seen = dict(enumerate(ranks.gather(own))) if together else {ranks.own: own}
        # One rank's batch shows in every rank's totals, and says more.
        in_batches = [name for one in seen.values() for name in one if one[name].batch >= 0]
        in_totals = [name for one in seen.values() for name in one if not name.endswith(tuple(in_batches))]
        names = list(dict.fromkeys([*in_batches, *in_totals]))
        for name in list(filter(is_loss, names))[:1] or names:
            incident = self._report(name, {rank: one[name] for rank, one in seen.items() if name in one}, bad)
            if incident.action != "warn":
                return incident
        return None

    def _sight(self, name: str, value: float, step: Step, note: str | None = None) -> None:
        if name in self._sightings:
            return
        symptoms = (name, self._examiner.dirty_tensors())
        answer = Answer()
        if is_due := self._is_due(symptoms):
            with self._fit.model.at_start():
                is_sharded = self._fit.ranks.is_sharded
                answer = (
                    Answer(note=_SHARDED) if is_sharded else self._examiner.diagnose(step, backward=False)
                )
        if answer.diagnosis is not None:
            self._responder.keep_samples(answer.diagnosis, self._kept)
        answer = answer._replace(note="; ".join(filter(None, (note, answer.note))))
        self._sightings[name] = _Sighting(value, self._number, answer, symptoms, is_due)

    def _is_due(self, symptoms: Hashable) -> bool:
        """Replay in the 1st, 2nd, 4th and further such pass that shows these symptoms."""
        self._showings[symptoms] = self._showings.get(symptoms, 0) + 1
        return bool(self._fit.settings.diagnose) and self._showings[symptoms].bit_count() == 1

    def _report(self, name: str, by_rank: Mapping[int, _Sighting], bad: Mapping[str, float]) -> Incident:
        fit = self._fit
        at_fault = [rank for rank, one in by_rank.items() if one.answer.diagnosis]
        at_fault = at_fault or [rank for rank, one in by_rank.items() if one.batch >= 0] or list(by_rank)
        first = by_rank[at_fault[0]]
        trigger: Trigger = "validation" if is_loss(name) else "metric"
        finding = (
            Finding(trigger, first.value) if is_loss(name) else Finding(trigger, None, {name: first.value})
        )
        verdict = fit.policy.decide(trigger)
        incident = replace(fit.journal.incident(finding, verdict), batch=first.batch)
        incident = self._responder.located(
            incident, first.answer.diagnosis, at_fault if first.batch >= 0 else ()
        )
        seen_by_trackers = bad if is_loss(name) else {key: bad[key] for key in bad if key.endswith(name)}
        trackers = (
            advice.for_trackers(fit.loop.callbacks, seen_by_trackers) if verdict.action == "warn" else []
        )
        incident = noting(incident, first.answer.note, self._responder.spike_note, *trackers)
        return fit.journal.record(incident, first.symptoms, (), first.was_replayed)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
