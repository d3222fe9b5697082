"""A spike's diagnosis names the rows and the value, and says nothing that it has not seen."""

import pytest
import torch
from torch import nn

from fastnan.diagnosis.spike import explain_spike, outlying_values
from tests.runtime.diagnosis.support import Net, data, marked_line, mse_step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.ReLU(), nn.Linear(16, 4))


def explained(model, batch, step=mse_step):
    step(model, data(rows=16)).backward()
    usual = float(nn.utils.get_total_norm([weight.grad for weight in model.parameters()]))
    return explain_spike(model, step, batch, n_inputs=1, usual_norm=2 * usual)


@pytest.mark.parametrize("side", ["input", "target"])
def test_three_sentinels(side):
    batch = data(rows=16)
    batch[side == "target"][[1, 6, 11], 2] = -99999
    for found in (explained(mlp(), batch), outlying_values(batch, 1)):
        assert (found.phase, found.rows, found.column_indices) == (side, (1, 6, 11), (2,))
        assert "holds -99999 at index 2 of its last axis" in found.cause


def test_batch_norm_mutes_an_input_beside_a_target():
    x, y = data(rows=16)
    x[5, 0] = y[3, 1] = -99999
    assert explained(mlp(nn.BatchNorm1d(16)), (x, y)).rows == (3, 5)


def test_an_ordinary_batch_has_no_explanation():
    assert explained(mlp(), data(rows=16)) is None


def test_a_spike_of_the_whole_batch_blames_no_row():
    x, y = data(rows=16)
    assert explained(mlp(), (x, y + 1e4)) is None


def test_a_near_zero_denominator_is_found():
    def forward(net, x):
        return net.fc(x) / x.abs().sum(1, keepdim=True).square()  # culprit

    x, y = data(rows=16)
    x[7] *= 1e-4
    found = explained(Net(forward), (x, y))
    assert (found.line, found.rows) == (marked_line(forward), (7,))
    assert "overflow" not in found.cause


ORDINARY = {
    "columns of different scales": lambda: torch.randn(32, 3) * torch.tensor([1e-3, 1, 1e6]),
    "a heavy tail": lambda: (2 * torch.randn(64, 20)).exp(),
    "sparse pixels": lambda: (torch.rand(32, 64) < 0.02) * 255.0,
    "one mask of 255": lambda: torch.cat([torch.zeros(15, 1, 8, 8), torch.full((1, 1, 8, 8), 255.0)]),
    "an additive mask": lambda: torch.zeros(16, 9).masked_fill(torch.rand(16, 9) < 0.1, -1e9),
    "ignored labels": lambda: torch.tensor([0, 1, 1, 0, -100, 1, 0, 1]),
    "soft labels": lambda: (20 * torch.randn(32, 10)).softmax(1),
    "a batch of two": lambda: torch.tensor([[1.0, 2], [1, 900]]),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_has_no_outlier(name):
    assert outlying_values((ORDINARY[name](),), 1) is None


def test_a_sentinel_in_a_column_of_zeros_and_in_an_image():
    table, images = torch.rand(16, 4), torch.rand(16, 3, 4, 4)
    table[:, 0] = 0
    table[2, 0] = images[9, 1, 2, 2] = -999
    assert outlying_values((table, images), 2).rows == (2, 9)
