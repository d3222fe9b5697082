"""One bad validation batch neither spoils the model nor hides another fault."""

import pytest
import torch
from torch import nn

from fastnan import NanGuard
from tests.runtime.learners import is_finite, learner_on, pattern
from tests.runtime.loops import LOOPS, Fit


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("centre", torch.zeros(4))
        self.hidden = (torch.zeros(1),)

    def forward(self, x):
        self.centre.lerp_(x.mean(0), 0.1)
        y = super().forward(x - self.centre) * (1 + self.hidden[0])
        self.hidden = (y.detach().mean(0).tanh() / 10,)
        return y


@pytest.mark.parametrize("loop", LOOPS)
def test_state_that_validation_spoils_is_put_back(loop):
    fit = Fit(pattern(".."), Remembering(), valid=pattern(".x."), epochs=2).run(loop)
    (warning,) = fit.guard.warnings
    assert fit.guard.incidents == [] and is_finite(fit.model)
    assert "centre and" in str(warning) and "hidden non-finite" in str(warning)


def test_a_dirty_row_does_not_hide_a_fault_of_the_model():
    class Rooting(nn.Linear):
        def forward(self, x):
            return super().forward(x if self.training else x.sqrt())

    guard = NanGuard()
    valid = [(pattern("x")[0][0].abs(), torch.zeros(8, 1)), *pattern("..")]
    learner_on(pattern("."), Rooting(4, 1), valid=valid).fit(2, cbs=guard)
    assert [(one.batch, one.diagnosis.phase) for one in guard.warnings] == [(0, "input"), (1, "forward")]
