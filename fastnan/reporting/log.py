"""Tell the user about trouble, ever more briefly, through the `fastnan` logger."""

import logging
from collections import Counter
from collections.abc import Callable

from fastnan.incident import Incident
from fastnan.reporting.summary import Fault, counted

# Everything is a warning, which Python shows even where logging was never set up.
logger = logging.getLogger("fastnan")

_FAULTS_SHOWN = 5
# These come back with every epoch, and the summary counts them.
_SAID_ONCE = ("validation", "metric", "no_batches")


def say(message: str) -> None:
    """Log one message."""
    logger.warning("fastnan: %s", message)


class Reporter:
    """The messages of one fit."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write
        self._streak = 0
        self._streak_was_reported = False
        self._in_epoch: Counter[str] = Counter()
        self._n_troubled_epochs = 0
        self._said: set[str] = set()

    def once(self, message: str) -> None:
        """Say something the first time only."""
        if message not in self._said:
            self._said.add(message)
            self.write(message)

    def trouble(self, incident: Incident, fault: Fault) -> None:
        """Report a fault in full once. Its 2nd, 4th, 8th and further such repeats take a line."""
        if is_cancelled := incident.action in ("skip", "rollback"):
            self._streak += 1
            self._in_epoch[fault.label] += 1
        if fault.count == 1 or incident.action not in ("skip", "warn"):
            self.write(str(incident))
            self._streak_was_reported |= is_cancelled
        elif fault.count.bit_count() == 1 and incident.trigger not in _SAID_ONCE:
            samples = incident.diagnosis.samples if incident.diagnosis else ""
            which = f"{fault.label}, {samples}" if samples else fault.label
            self.write(f"{incident.headline} ({fault.count} so far like {which})")

    def healthy(self, epoch: int, batch: int) -> None:
        """Report the end of a streak that was reported in full."""
        if self._streak_was_reported:
            after = counted(self._streak, "bad batch")
            self.write(f"recovered at batch {batch} of epoch {epoch}, after {after}")
        self._streak, self._streak_was_reported = 0, False

    def epoch_is_over(self, epoch: int, n_batches: int) -> None:
        """Sum up the 1st, 2nd, 4th and further such epoch that skipped anything."""
        self._n_troubled_epochs += bool(self._in_epoch)
        if self._in_epoch and self._n_troubled_epochs.bit_count() == 1:
            groups = "; ".join(f"{n} from {label}" for label, n in self._in_epoch.most_common(_FAULTS_SHOWN))
            self.write(
                f"epoch {epoch} skipped {self._in_epoch.total()} of {counted(n_batches, 'batch')}: {groups}"
            )
        self._in_epoch.clear()
