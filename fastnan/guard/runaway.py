"""Tell a loss that has run away from one that rises for a reason, as a GAN's does."""

import math
from statistics import median

BLOCK = 10
_FAR = 100
_WEIGHT_JUMP = 2.0
_BLOCKS_TO_JUMP = 10


class LossTrend:
    """Follows the median loss of each block of healthy batches.

    It has run away once it is a hundred times what it began at, or once it has lost most of its progress
    while the weights jumped in size. It must stay there for a whole block.
    """

    def __init__(self) -> None:
        self._block: list[float] = []
        self._first: float | None = None
        self.best = self.level = math.inf  # the medians of the best block and of the latest
        self._calm_weights: list[float] = []  # their norm at the end of the latest blocks
        self._was_away = self._is_reported = False

    @property
    def wants_weights(self) -> bool:
        """Does the coming batch end a block?"""
        return len(self._block) == BLOCK - 1

    def add(self, loss: float, weight_norm: float) -> bool:
        """Note a batch, and say whether the loss has just been found to have run away."""
        self._first = loss if self._first is None else self._first
        self._block.append(loss)
        if len(self._block) < BLOCK:
            return False
        block, self._block = self._block, []
        self.level = level = median(block)
        has_jumped = weight_norm > _WEIGHT_JUMP * min(self._calm_weights, default=math.inf)
        is_away = self.is_far(min(block)) or (has_jumped and self._has_lost_progress(level))
        stays_away = is_away and (self._was_away or self.is_far(min(block)))
        self._was_away = is_away
        if not is_away:
            self.best = min(self.best, level)
            is_calm = self.is_calm(level)
            earlier = [] if is_calm else self._calm_weights[1 - _BLOCKS_TO_JUMP :]
            self._calm_weights = [*earlier, weight_norm]
            self._is_reported &= not is_calm
        is_news, self._is_reported = stays_away and not self._is_reported, self._is_reported or stays_away
        return is_news

    def is_calm(self, loss: float) -> bool:
        """Within twice the best loss, or, for a best near zero, keeping half of the progress made."""
        first = self._first or 0.0
        best = min(self.best, first)
        return loss <= best + max(abs(best), (first - best) / 2)

    def is_far(self, loss: float) -> bool:
        """Is this orders of magnitude above where the fit began?"""
        return self._first is not None and loss > _FAR * max(abs(self._first), 1.0)

    @property
    def ends_far(self) -> bool:
        """Is the latest loss far, with no word said of it yet?"""
        return bool(self._block) and self.is_far(self._block[-1]) and not self._is_reported

    def go_back(self) -> None:
        """Forget the losses of weights that were rolled back."""
        self._block, self._calm_weights, self._was_away, self._is_reported = [], [], False, False

    def _has_lost_progress(self, level: float) -> bool:
        first = self._first or 0.0
        progress = first - self.best
        return progress > abs(first) / 2 and level > self.best + 0.75 * progress and not self.is_calm(level)
