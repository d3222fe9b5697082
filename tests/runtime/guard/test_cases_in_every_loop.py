"""Every case, through all four loops with their real libraries."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from tests.runtime import cases
from tests.runtime.learners import assert_identical
from tests.runtime.loops import LOOPS, TORCH_LOOPS, Fit


def check_failing_case(name, loop, device="cpu"):
    case = cases.load(name)
    model, loss_func, good, bad = case.build()
    optimizer = partial(torch.optim.Adam, lr=1e-4, eps=1e-3)
    fit = Fit([bad, good, good], model, loss_func, optimizer=optimizer, device=device).run(loop)
    (incident,) = fit.guard.incidents
    assert (incident.epoch, incident.batch, incident.action) == (0, 0, "skip")
    assert_identical(fit.states[0], fit.states[1])
    assert len(fit.rates) == 2 and not fit.guard.warnings
    assert (incident.diagnosis.phase, incident.diagnosis.rows) == (case.PHASE, tuple(case.BAD_ROWS or ()))
    if line := cases.culprit_line(case):
        assert (incident.diagnosis.file, incident.diagnosis.line) == (case.__file__, line)


@pytest.mark.parametrize("loop", TORCH_LOOPS)
@pytest.mark.parametrize("name", cases.FAILING)
def test_failing_case_gives_one_incident_no_trace_and_its_line(name, loop):
    check_failing_case(name, loop)


# The simulated device has no autocast.
@pytest.mark.parametrize("name", [name for name in cases.FAILING if not name.startswith("fp16")])
def test_failing_case_on_a_device(name, sim):
    check_failing_case(name, LOOPS[cases.FAILING.index(name) % len(LOOPS)], sim.DEVICE)


@pytest.mark.parametrize("loop", TORCH_LOOPS)
@pytest.mark.parametrize("name", cases.HEALTHY)
def test_healthy_case_is_bit_identical(name, loop):
    def outcome(guarded):
        random.seed(0), np.random.seed(0)
        model, loss_func, batch = cases.load(name).build()
        fit = Fit([batch] * 3, model, loss_func, epochs=2, optimizer=partial(torch.optim.SGD, lr=1e-2))
        fit.run(loop, guarded, action="rollback", snapshot_every=2, spikes="skip")
        assert not guarded or fit.guard.incidents == fit.guard.warnings == []
        return [fit.states, fit.logged, torch.rand(1), random.random(), np.random.rand()]

    assert_identical(outcome(True), outcome(False))
