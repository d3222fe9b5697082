"""Every case, through a real Learner."""

import random

import numpy as np
import pytest
import torch
from fastai.optimizer import SGD, Adam

from fastnan import NanGuard
from tests.runtime import cases
from tests.runtime.learners import assert_identical, learner_on, on, training_state


def fit_failing_case(name, **options):
    """Fit on a bad batch and two good ones; return the guard, and the state before and after the bad one."""
    model, loss_func, good, bad = cases.load(name).build()
    learn = learner_on([bad, good, good], model, loss_func, valid=[good])
    learn.dls.loaders[1].batches.clear()  # a gradient penalty cannot run under `no_grad`
    states = []
    record = on("before_batch", lambda learn: states.append(training_state(learn)))
    guard = NanGuard(**options)
    learn.fit(1, 1e-4, cbs=[guard, record])
    return learn, guard, states


@pytest.mark.parametrize("name", cases.FAILING)
def test_failing_case_gives_one_incident_no_trace_and_its_line(name):
    case = cases.load(name)
    learn, guard, states = fit_failing_case(name)
    (incident,) = guard.incidents
    assert (incident.epoch, incident.batch, incident.action) == (0, 0, "skip")
    assert_identical(states[0], states[1])
    assert len(learn.recorder.losses) == 2
    assert incident.diagnosis.phase == case.PHASE
    assert incident.diagnosis.rows == tuple(case.BAD_ROWS or ())
    if line := cases.culprit_line(case):
        assert (incident.diagnosis.file, incident.diagnosis.line) == (case.__file__, line)


@pytest.mark.parametrize("name", cases.FAILING)
def test_diagnosis_changes_nothing(name):
    def outcome(diagnose):
        learn, _, _ = fit_failing_case(name, diagnose=diagnose)
        return {**training_state(learn), "random": torch.get_rng_state()}

    assert_identical(outcome(3), outcome(0))


@pytest.mark.parametrize("action", ["skip", "rollback"])
@pytest.mark.parametrize("name", cases.HEALTHY)
def test_healthy_case_is_bit_identical(name, action):
    def outcome(*callbacks):
        random.seed(0), np.random.seed(0)
        model, loss_func, batch = cases.load(name).build()
        # fastai's Adam takes neither sparse nor complex gradients.
        exotic = any(p.is_complex() for p in model.parameters()) or any(
            getattr(m, "sparse", 0) for m in model.modules()
        )
        learn = learner_on([batch] * 3, model, loss_func, opt_func=SGD if exotic else Adam)
        learn.fit_one_cycle(2, 1e-2, cbs=list(callbacks))
        return {**training_state(learn), "random": [torch.rand(1), random.random(), np.random.rand()]}

    guard = NanGuard(action, snapshot_every=2)
    assert_identical(outcome(guard), outcome())
    assert guard.incidents == []
