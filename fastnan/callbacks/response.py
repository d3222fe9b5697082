"""Answer one bad batch: undo it, explain it, decide, and record the incident."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fastai.learner import Learner

from fastnan.callbacks import advice
from fastnan.callbacks.recovery import Recovery
from fastnan.callbacks.replay import BatchReplay
from fastnan.diagnosis.record import Diagnosis
from fastnan.guard.policy import Policy, Verdict
from fastnan.guard.step_check import Finding
from fastnan.incident import Incident, Trigger
from fastnan.reporting.log import say
from fastnan.settings import Settings
from fastnan.tensors.ranks import Ranks

# DDP averages gradients, so a bad one shows on every rank and accuses none.
_SHARED: tuple[Trigger, ...] = ("gradient", "huge_gradient", "loss_scale")


class _Evidence(NamedTuple):
    """What one rank learned by replaying its own batch."""

    reproduced: bool = False
    diagnosis: Diagnosis | None = None
    note: str | None = None


class Responder:
    """Every rank goes through the same steps here, and ends with the same incident."""

    def __init__(
        self,
        learn: Learner,
        settings: Settings,
        policy: Policy,
        replay: BatchReplay,
        recovery: Recovery | None,
    ) -> None:
        self._learn, self._settings, self._policy = learn, settings, policy
        self._replay, self._recovery = replay, recovery
        self._ranks = Ranks(learn.model)
        self._n_replayed = 0

    def to_weights(self, finding: Finding) -> Incident:
        """Answer weights that are non-finite. They are the same on every rank, and no batch is to blame."""
        verdict = self._policy.decide(finding.trigger, dirty=False)
        incident = self._incident(finding, verdict)
        if finding.trigger == "weights":
            incident = _noting(incident, advice.for_broken_weights(self._learn))
        return self._carry_out(incident, verdict)

    def to_batch(self, findings: Sequence[Finding | None]) -> Incident:
        """Answer a batch that has been undone, given each rank's finding."""
        found = {rank: finding for rank, finding in enumerate(findings) if finding is not None}
        accused = [rank for rank, finding in found.items() if finding.trigger not in _SHARED]
        first = found[(accused or list(found))[0]]
        dirty = [rank for rank, flag in enumerate(self._ranks.gather(self._replay.is_dirty())) if flag]
        verdict = self._policy.decide(first.trigger, dirty=bool(dirty))

        evidence = self._ranks.gather(self._examine(found.get(self._ranks.own), verdict, bool(accused)))
        reproduced = [rank for rank in found if evidence[rank].reproduced]
        # SyncBatchNorm spreads one rank's NaN to every loss, so replays and data outrank the losses.
        at_fault = reproduced or [rank for rank in accused if rank in dirty] or accused
        lead = (at_fault or list(found))[0]
        diagnosis = evidence[lead].diagnosis

        if verdict.restore and self._data_is_to_blame(diagnosis, lead):
            verdict = Verdict(
                "raise", f"{verdict.reason}; the data is to blame, so a rollback would not help"
            )
        incident = self._incident(found[lead], verdict)
        incident = replace(
            incident, diagnosis=diagnosis, ranks=tuple(at_fault) if self._ranks.count > 1 else ()
        )
        incident = _noting(incident, evidence[lead].note)
        if verdict.action == "raise" and self._settings.action != "raise":
            incident = _noting(incident, self._advice(diagnosis))
        own = evidence[self._ranks.own]
        if self._settings.save_dir is not None and (own.diagnosis or (own.note and lead == self._ranks.own)):
            incident = _noting(incident, self._save(replace(incident, diagnosis=own.diagnosis)))
        return self._carry_out(incident, verdict)

    def to_last_streak(self) -> str | None:
        """Answer a fit that ran out of batches before a divergence could exhaust patience."""
        if not (self._policy.streak_of_clean_data and advice.has_diverged(self._learn)):
            return None
        message = "the fit ends on bad batches, and its weights look diverged"
        if self._recovery is None:
            return f"{message}; {advice.FOR_DIVERGENCE}"
        if self._recovery.checkpoints.last_loss_is_calm():
            return None
        return f"{message}: {self._recovery.roll_back(going_on=False)}"

    def _examine(self, finding: Finding | None, verdict: Verdict, rank_is_known: bool) -> _Evidence:
        is_due = self._n_replayed < self._settings.diagnose or verdict.action != "skip"
        self._n_replayed += 1
        if finding is None or not self._settings.diagnose:
            return _Evidence()
        if is_due:
            diagnosis, note = self._replay.diagnose(finding.trigger)
            return _Evidence(diagnosis is not None, diagnosis, note)
        return _Evidence(self._ranks.count > 1 and not rank_is_known and bool(self._replay.fails()))

    def _advice(self, diagnosis: Diagnosis | None) -> str | None:
        if self._is_dirty_data(diagnosis):
            return advice.for_dirty_data(diagnosis, self._replay.n_rows)
        return advice.FOR_DIVERGENCE if self._recovery is None and advice.has_diverged(self._learn) else None

    def _is_dirty_data(self, diagnosis: Diagnosis | None) -> bool:
        return self._policy.mostly_dirty and (diagnosis is None or diagnosis.phase in ("input", "target"))

    def _data_is_to_blame(self, diagnosis: Diagnosis | None, lead: int) -> bool:
        """Tell bad data from divergence."""
        if self._is_dirty_data(diagnosis):
            return True
        if diagnosis is None or not diagnosis.rows or diagnosis.phase not in ("forward", "backward"):
            return False
        # Finite rows can be bad too. Then they fail under the sound weights as well, and the others do not.
        assert self._recovery is not None
        fails_anyway = False
        if lead == self._ranks.own and len(diagnosis.rows) < self._replay.n_rows:
            with self._recovery.checkpoints.visiting_sound():
                fails_anyway = bool(self._replay.fails())
        return any(self._ranks.gather(fails_anyway))

    def _incident(self, finding: Finding, verdict: Verdict) -> Incident:
        learn = self._learn
        return _noting(
            Incident(learn.epoch, learn.iter, action=verdict.action, **vars(finding)), verdict.reason
        )

    def _carry_out(self, incident: Incident, verdict: Verdict) -> Incident:
        if not verdict.restore:
            return incident
        assert self._recovery is not None
        self._policy.rolled_back()
        return _noting(incident, self._recovery.roll_back(going_on=verdict.action == "rollback"))

    def _save(self, incident: Incident) -> str:
        try:
            return f"saved to {self._replay.save(self._settings.save_dir, incident, self._ranks.own)}"
        except Exception as error:  # a full disk must not cost the run
            warning = f"could not save the incident in {self._settings.save_dir}: {error}"
            say(warning)
            return "the incident could not be saved"


def _noting(incident: Incident, note: str | None) -> Incident:
    return incident if note is None else replace(incident, notes=(*incident.notes, note))
