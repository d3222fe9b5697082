"""Tell the user about incidents, ever more briefly, through the `fastnan` logger."""

import logging
from collections import Counter
from collections.abc import Callable

from fastnan.incident import Incident

# Everything is a warning, which Python shows even where logging was never set up.
logger = logging.getLogger("fastnan")

FULL_REPORTS = 3
_PLACES_SHOWN = 5
_UNKNOWN = "not diagnosed"


def say(message: str) -> None:
    """Log one message."""
    logger.warning("fastnan: %s", message)


def counted(number: int, noun: str) -> str:
    """Write "1 batch" or "2 batches"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}{'es' if noun.endswith('ch') else 's'}"


class Reporter:
    """The messages of one fit."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write
        self.n_incidents = 0
        self._streak = 0
        self._streak_was_reported = False
        self._places: Counter[str] = Counter()
        self._said: set[str] = set()

    def once(self, topic: str, make_message: Callable[[], str]) -> None:
        """Say something the first time only."""
        if topic not in self._said:
            self._said.add(topic)
            self.write(make_message())

    def incident(self, incident: Incident) -> None:
        """Report the first few in full, then only the 4th, 8th, 16th and so on, in a line."""
        self.n_incidents += 1
        self._streak += 1
        if incident.action in ("skip", "rollback"):
            diagnosis = incident.diagnosis
            self._places[f"from {diagnosis.place}" if diagnosis else _UNKNOWN] += 1
        if self.n_incidents <= FULL_REPORTS or incident.action != "skip":
            self.write(str(incident))
        elif self.n_incidents.bit_count() == 1:
            self.write(
                f"{incident.headline} ({self.n_incidents} so far; next report at {2 * self.n_incidents})"
            )
        else:
            return
        self._streak_was_reported = True

    def healthy(self, epoch: int, batch: int) -> None:
        """Report the end of a streak, unless all of it went unreported."""
        if self._streak_was_reported:
            self.write(
                f"recovered at batch {batch} of epoch {epoch}, after {counted(self._streak, 'bad batch')}"
            )
        self._streak, self._streak_was_reported = 0, False

    def end_epoch(self, epoch: int, n_batches: int) -> None:
        """Sum up an epoch that skipped anything, grouping repeats from one line."""
        if self._places:
            summary = f"epoch {epoch} skipped {self._places.total()} of {counted(n_batches, 'batch')}"
            if self._places.keys() != {_UNKNOWN}:
                places = sorted(self._places.most_common(_PLACES_SHOWN), key=lambda one: one[0] == _UNKNOWN)
                groups = (f"{count} {place}" for place, count in places)
                summary += f": {'; '.join(groups)}"
            self.write(summary)
            self._places.clear()
