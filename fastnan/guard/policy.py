"""Incidents in; skip, roll back, stop or raise out. It holds counters and no tensors."""

from typing import NamedTuple

from fastnan.incident import Action, Trigger


class Verdict(NamedTuple):
    """What to do about a bad batch."""

    action: Action
    reason: str | None = None  # why skipping is not enough
    restore: bool = False  # go back to the last sound snapshot first


class Policy:
    """Counts bad batches, so that skipping never hides a broken run."""

    def __init__(self, action: Action, patience: int, max_rollbacks: int, lr_sweep: bool = False) -> None:
        self._action, self._patience, self._max_rollbacks = action, patience, max_rollbacks
        self._lr_sweep = lr_sweep
        self._n_batches = 0
        self.rollbacks, self._any_healthy = 0, False
        self._in_a_row = self._dirty_in_a_row = self._in_epoch = self._dirty_in_epoch = 0

    def start_epoch(self, n_batches: int) -> None:
        """A streak carries over from the last epoch; the epoch's count does not."""
        self._n_batches = n_batches
        self._in_epoch = self._dirty_in_epoch = 0

    def healthy(self) -> None:
        """End a streak."""
        self._any_healthy = True
        self._in_a_row = self._dirty_in_a_row = 0

    def decide(self, trigger: Trigger, dirty: bool) -> Verdict:
        """Count one bad batch, `dirty` if its data was non-finite, and say what to do."""
        self._in_a_row += 1
        self._in_epoch += 1
        self._dirty_in_a_row += dirty
        self._dirty_in_epoch += dirty
        reason = self._reason_to_end(trigger)
        if self._lr_sweep:  # divergence is the point of a sweep
            return (
                Verdict("stop", f"{reason}, so the learning rate sweep ends") if reason else Verdict("skip")
            )
        if self._action in ("stop", "raise"):
            return Verdict(self._action, reason or f'the guard was made with action="{self._action}"')
        if reason is None:
            return Verdict("skip")
        if self._action == "skip" or trigger == "initial_weights":
            return Verdict("raise", reason)
        if self.rollbacks == self._max_rollbacks:
            return Verdict("raise", f"{reason}, and all {self.rollbacks} rollbacks are used up", restore=True)
        return Verdict("rollback", reason, restore=True)

    @property
    def streak_of_clean_data(self) -> bool:
        """Did the latest batch fail, and not, or not only, over non-finite data?"""
        return self._in_a_row > self._dirty_in_a_row and not self._lr_sweep

    @property
    def mostly_dirty(self) -> bool:
        """Did most of the batches that exhausted patience hold non-finite data?"""
        if self._in_a_row >= self._patience:
            return 2 * self._dirty_in_a_row > self._in_a_row
        return 2 * self._dirty_in_epoch > self._in_epoch

    def rolled_back(self) -> None:
        """Start counting afresh."""
        self.rollbacks += 1
        self.healthy()
        self.start_epoch(self._n_batches)

    def _reason_to_end(self, trigger: Trigger) -> str | None:
        if trigger in ("weights", "initial_weights"):
            return "skipping cannot mend weights"
        # A sweep that has yet to take a step has not diverged, and has nothing to show.
        if self._in_a_row >= self._patience and (self._any_healthy or not self._lr_sweep):
            return f"{self._in_a_row} bad {'batch' if self._in_a_row == 1 else 'batches'} in a row (patience)"
        if 2 * self._in_epoch > self._n_batches and not self._lr_sweep:
            return f"more than half of the epoch's batches were bad ({self._in_epoch} of {self._n_batches})"
        return None
