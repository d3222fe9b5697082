"""Ctrl-C at any moment of a diagnosis leaves the model, its code and torch's modes as they were."""

import signal
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from fastnan.diagnosis import diagnose
from tests.runtime.diagnosis.support import data, mse_step

pytestmark = pytest.mark.usefixtures("ctrl_c_raises")
POINTS = 60


class Radius(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)

    def forward(self, x):
        # A reentrant checkpoint makes the replay swap the weights for stand-ins.
        return checkpoint(torch.square, self.fc(x), use_reentrant=True).sqrt() + self.norm(x)


def state_of(model):
    return (
        [(id(weight), weight.requires_grad, weight.grad) for weight in model.parameters()],
        model.norm.running_mean.tolist(),
        Radius.forward.__code__,
        torch.is_grad_enabled(),
        torch.autograd.is_multithreading_enabled(),
        _get_current_dispatch_mode_stack(),
        torch.get_rng_state().tolist(),
        signal.getsignal(signal.SIGINT),
    )


def diagnose_until(model, batch, last_call):
    """Press Ctrl-C at that Python call, and return how many were made."""
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += event == "call"
        if calls == last_call and event == "call":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        diagnose(model, mse_step, batch)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call():
    model, batch = Radius(), data(zero=[2])
    diagnose(model, mse_step, batch)
    before, total = state_of(model), diagnose_until(model, batch, None)
    for point in range(1, total, total // POINTS):
        diagnose_until(model, batch, point)
        assert state_of(model) == before, point


def test_a_long_step_is_interrupted_at_once():
    reached = []

    def step(model, batch):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0)
        reached.append(True)

    with pytest.raises(KeyboardInterrupt):
        diagnose(nn.Linear(4, 4), step, data())
    assert not reached
