"""What a healthy step costs, in counts, and what many bad ones keep."""

import math

import pytest
import torch
from torch import nn

from fastnan import NanGuard, history
from fastnan.incident import Incident
from tests.runtime.counting import HostReads, LargeOutputs
from tests.runtime.learners import good_batch, learner_on, pattern


def masked_mlp():
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 1))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("lowest", torch.full((2,), torch.finfo().min))
    return model


def added_per_step(counter, prepare=lambda learn: learn, **options):
    """How much more each further step counts with the guard than without."""

    def count(n_steps, guarded):
        learn = prepare(learner_on(pattern("." * n_steps), masked_mlp(), valid=[good_batch()]))
        with counter() as counted:
            learn.fit(1, cbs=NanGuard(**options) if guarded else None)
        return counted.count

    return ((count(8, True) - count(8, False)) - (count(4, True) - count(4, False))) / 4


@pytest.mark.parametrize(
    "options", [{}, {"action": "rollback"}, {"components": lambda learn: {"a": learn.loss}}]
)
def test_one_host_sync(options):
    assert added_per_step(HostReads, **options) == 1


def test_one_host_sync_under_a_scaler(cpu_amp):
    assert added_per_step(HostReads, lambda learn: learn.to_fp16(init_scale=4.0)) == 1


def test_no_copy_of_parameters_or_gradients():
    assert added_per_step(lambda: LargeOutputs(64 * 64)) == 0


def test_a_million_incidents_take_bounded_memory():
    kept = history.History()
    first, later = Incident(0, 0, "loss", "skip"), Incident(9, 9, "loss", "skip")
    for number in range(1_000_000):
        kept.add(first if number < 100 else later)
        kept.curve.add(action="skip")
    assert kept.incidents == [first] * 100 + [later] * 900 and kept.n_incidents == 1_000_000
    assert len(kept.curve.points) <= history.MAX_POINTS


def test_a_real_fit_keeps_the_first_and_the_latest(monkeypatch):
    monkeypatch.setattr(history, "MAX_INCIDENTS", 4)
    monkeypatch.setattr(history, "FIRST_INCIDENTS_KEPT", 1)
    guard = NanGuard(diagnose=0)
    learner_on(pattern(".x" * 8)).fit(1, cbs=guard)
    assert [incident.batch for incident in guard.incidents] == [1, 11, 13, 15]


def test_a_full_curve_keeps_its_peaks_and_marks():
    curve = history.Curve()
    for batch in range(3 * history.MAX_POINTS):
        curve.add(action="skip") if batch == 77 else curve.add(50.0 if batch == 1001 else 1.0, 1.0)
    assert [point.first_batch for point in curve.points if point.loss != 1] == [1000]
    assert [point.first_batch for point in curve.points if point.actions] == [76]
