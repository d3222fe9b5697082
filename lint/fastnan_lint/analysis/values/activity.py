"""Where a line runs. The same zero is a fault in a loss, and an oddity in a plot."""

from dataclasses import dataclass
from enum import Enum, auto


class Stage(Enum):
    SETUP = auto()  # once, or for show: a constructor, a plot, a printed line
    SCRIPT = auto()  # at the top of a script or notebook
    HELPER = auto()  # in a function that may serve any of the others
    METRIC = auto()
    TRAINING = auto()  # in a forward pass, a loss or an optimizer


@dataclass(slots=True, eq=False)
class Activity:
    """A run of a function or a loop. Its steps share it, because a later `backward()` changes the stage."""

    stage: Stage
