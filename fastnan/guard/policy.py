"""Every decision of the guard. It holds counters and no tensors, and all ranks tell it the same."""

from typing import Literal, NamedTuple

from fastnan.incident import Response, Trigger
from fastnan.settings import Settings

# Above this scale an overflow is the scaler's business. From it down, a replay tells overflow from a bug.
SUSPECT_SCALE = 1.0
# Here healthy float16 gradients start to round to zero, so the scale may fall no further.
LEAST_SCALE = 2.0**-6
# Where an epoch's length is unknown, so many batches stand in for it.
STRETCH = 100

_NOT_OF_A_BATCH: dict[Trigger, str] = {
    "weights": "skipping cannot mend weights",
    "initial_weights": "skipping cannot mend weights",
    "optimizer": "the step was not taken, so the weights are unharmed",
    "runaway": "it has stayed far above its best",
}
_NEVER_TRAINED = "no batch has trained"


class Verdict(NamedTuple):
    """What to do."""

    action: Response
    reason: str | None = None  # why skipping is not enough
    restore: bool = False  # go back to the last sound snapshot first


class Evidence(NamedTuple):
    """What looking into the trouble found."""

    born_in_data: bool | None = None  # None: there is no diagnosis
    fails_when_sound: bool = False  # some of the rows fail under the last sound weights too
    returns_after_rollback: bool = False  # the optimizer would spoil the restored weights again


class Policy:
    """Counts bad batches, so that skipping never hides a broken run."""

    def __init__(self, settings: Settings, is_sweep: bool = False) -> None:
        self._settings, self._is_sweep = settings, is_sweep
        self.can_roll_back = settings.action == "rollback" and not is_sweep
        self.watches_history = not is_sweep  # divergence is the point of a sweep
        self._spikes = settings.spikes
        self._n_batches: int | None = None
        self._rollbacks, self._has_trained, self._has_failed = 0, False, False
        self._in_a_row = self._dirty_in_a_row = 0
        self._start_counting()

    def start_epoch(self, n_batches: int | None) -> None:
        """A streak carries over from the last epoch; the epoch's count does not."""
        self._n_batches = n_batches
        self._start_counting()

    def count_healthy(self) -> None:
        """End a streak."""
        self._count()
        self._has_trained = True
        self._in_a_row = self._dirty_in_a_row = 0

    def count_overflow(self) -> None:
        """Note a batch that was left to the scaler. It ends no streak, and is no sign of a broken run."""
        self._has_trained = True

    def count_bad(self, dirty: bool) -> None:
        """Count one bad batch, `dirty` if its data was non-finite or absurd."""
        self._count()
        self._has_failed = True
        self._in_a_row += 1
        self._in_epoch += 1
        self._dirty_in_a_row += dirty
        self._dirty_in_epoch += dirty

    def count_rollback(self, after_spike: bool) -> float:
        """Start counting afresh, and return the factor to put on the learning rate.

        Where a few rows did the damage the rate is innocent, and they would do it again in the next epoch.
        """
        self._rollbacks += 1
        self._in_a_row = self._dirty_in_a_row = 0
        self._start_counting()
        if after_spike and self._spikes == "warn":
            self._spikes = "skip"
            return 1.0
        return self._settings.lr_factor

    def on_overflow(self, scale: float) -> Literal["leave", "replay", "incident"]:
        """Say whose business non-finite gradients are, where a scaler would skip their step."""
        return "leave" if scale > SUSPECT_SCALE else "replay" if scale > LEAST_SCALE else "incident"

    def only_warns(self, trigger: Trigger) -> bool:
        """Is this reported, with the fit left as it is?"""
        if trigger == "spike":
            return self._spikes != "skip"
        if trigger == "validation":
            return self._settings.validation == "warn" or self._is_sweep
        if trigger == "runaway":
            return not self.can_roll_back
        return trigger in ("metric", "initial_buffers", "no_batches")

    def decide(self, trigger: Trigger, evidence: Evidence = Evidence()) -> Verdict:  # noqa: B008  (a tuple)
        """Say what to do about trouble that has been counted."""
        action, reason = self._settings.action, self._reason_to_end(trigger)
        if self.only_warns(trigger):
            return Verdict("warn")
        if trigger == "validation":
            choice = self._settings.validation
            return Verdict(choice, f'the guard was made with validation="{choice}"')
        if self._is_sweep:
            return (
                Verdict("stop", f"{reason}, so the learning rate sweep ends") if reason else Verdict("skip")
            )
        if action == "stop" and not self._has_trained:
            return Verdict("raise", reason or f"{_NEVER_TRAINED}, so there is no fit to stop")
        if action in ("stop", "raise"):
            return Verdict(action, reason or f'the guard was made with action="{action}"')
        if reason is None:
            return Verdict("skip")
        if action == "skip" or trigger in ("initial_weights", "optimizer"):
            return Verdict("raise", reason)
        if self.blames_data(evidence) or evidence.fails_when_sound:
            return Verdict("raise", f"{reason}; the data is to blame, so a rollback would not help")
        if not self._has_trained:
            return Verdict("raise", f"{reason}; {_NEVER_TRAINED}, so there is nothing to roll back to")
        if evidence.returns_after_rollback:
            return Verdict("raise", f"{reason}, and a lower rate would not help", restore=True)
        if self._rollbacks == self._settings.max_rollbacks:
            return Verdict(
                "raise", f"{reason}, and all {self._rollbacks} rollbacks are used up", restore=True
            )
        return Verdict("rollback", reason, restore=True)

    def blames_data(self, evidence: Evidence) -> bool:
        """Did most of the batches that exhausted patience hold bad data, and is that what fails?"""
        if self._in_a_row >= self._settings.patience:
            mostly = 2 * self._dirty_in_a_row > self._in_a_row
        else:
            mostly = 2 * self._dirty_in_epoch > self._in_epoch
        return mostly and evidence.born_in_data is not False

    @property
    def ends_on_clean_failures(self) -> bool:
        """Did the latest batch fail, and not, or not only, over bad data?"""
        return self._in_a_row > self._dirty_in_a_row and not self._is_sweep

    def at_end(
        self, has_diverged: bool, loss_is_calm: bool, overflow_hid_a_bug: bool = False
    ) -> Verdict | None:
        """Say what to do when the batches run out before the trouble could exhaust patience."""
        if not self._is_sweep and (overflow_hid_a_bug or (self._has_failed and not self._has_trained)):
            return Verdict("raise", _NEVER_TRAINED)
        if not has_diverged or (self.can_roll_back and loss_is_calm):
            return None
        reason = "the fit ends in trouble, and its weights look diverged"
        return Verdict("rollback", reason, restore=True) if self.can_roll_back else Verdict("warn", reason)

    def _start_counting(self) -> None:
        self._seen = self._in_epoch = self._dirty_in_epoch = 0

    def _count(self) -> None:
        if self._n_batches is None and self._seen == STRETCH:
            self._start_counting()
        self._seen += 1

    def _reason_to_end(self, trigger: Trigger) -> str | None:
        if trigger in _NOT_OF_A_BATCH:
            return _NOT_OF_A_BATCH[trigger]
        # A sweep that has yet to take a step has not diverged, and has nothing to show.
        if self._in_a_row >= self._settings.patience and (self._has_trained or not self._is_sweep):
            return f"{self._in_a_row} bad {'batch' if self._in_a_row == 1 else 'batches'} in a row (patience)"
        length = STRETCH if self._n_batches is None else self._n_batches
        if 2 * self._in_epoch > length and not self._is_sweep:
            of = "the latest" if self._n_batches is None else "the epoch's"
            return f"more than half of {of} batches were bad ({self._in_epoch} of {length})"
        return None
