"""What the guard needs to know of fastai's two kinds of mixed precision."""

import torch
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.learner import Learner
from torch import Tensor

from fastnan.callbacks.neighbours import find

# Above this scale an overflow is the scaler's business. From it down, a replay tells overflow from a bug.
SUSPECT_SCALE = 1.0
# Here healthy float16 gradients start to round to zero, so the scale may fall no further.
LEAST_SCALE = 2.0**-6


class LossScaling:
    """The fit's loss scale, which is 1 without mixed precision."""

    def __init__(self, learn: Learner) -> None:
        scaler = learn.scaler if find(learn, MixedPrecision) else None
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.non_native = next(iter(find(learn, NonNativeMixedPrecision)), None)
        self.skips_overflow = self.scaler is not None or bool(self.non_native and self.non_native.dynamic)
        self.is_active = self.scaler is not None or self.non_native is not None
        self._one = torch.ones((), device=next(learn.model.parameters()).device)

    def scale(self) -> Tensor:
        """The current scale, without a host sync."""
        if self.scaler is not None:
            scale: Tensor = self.scaler.scale(self._one)
            return scale
        return self._one if self.non_native is None else self._one * float(self.non_native.loss_scale)


def leave_autocast(learn: Learner) -> None:
    """End the autocast region of a batch that will never reach `after_loss`."""
    for callback in find(learn, MixedPrecision):
        callback("after_loss")
