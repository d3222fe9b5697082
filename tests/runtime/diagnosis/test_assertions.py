"""No replay hands a kernel what a device would assert on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastnan.diagnosis import diagnose
from fastnan.diagnosis.replay.sandbox import Sandbox
from fastnan.tensors.torch_internals import DispatchMode


class Kernels(DispatchMode):
    """Sits below the replay, and notes what the kernels refuse."""

    def __init__(self):
        super().__init__()
        self.refused = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            self.refused.append(f"{func}: {error}")
            raise


X = torch.arange(12.0).view(4, 3)
INDEXED = {
    "index": lambda i: X[i],
    "second axis": lambda i: X[:, i],
    "after a mask": lambda i: X.expand(2, 2, 4, 3)[torch.eye(2).bool()[:1].expand(2, 2), i],
    "assignment": lambda i: X.clone().index_put_((i,), torch.ones(3), accumulate=True),
    "index_select": lambda i: X.index_select(0, i),
    "index_add": lambda i: X.index_add(0, i, torch.ones(1, 3)),
    "index_copy": lambda i: X.index_copy(0, i, torch.ones(1, 3)),
    "index_fill": lambda i: X.index_fill(0, i, 1),
    "gather": lambda i: X.gather(-1, i[None]),
    "scatter": lambda i: X.scatter(0, i[None], 1.0),
    "scatter_add": lambda i: X.scatter_add(0, i[None], X),
    "scatter_reduce": lambda i: X.scatter_reduce(0, i[None], X, "amax"),
    "take": lambda i: X[0].take(i),
    "embedding": lambda i: F.embedding(i, X),
    "embedding with a norm": lambda i: F.embedding(i.abs(), X.clone(), max_norm=1.0),
    "embedding_bag": lambda i: F.embedding_bag(i[None], X),
    "cross_entropy": lambda i: F.cross_entropy(X[:1], i, ignore_index=5),
    "per pixel": lambda i: F.cross_entropy(X.view(1, 4, 3, 1), i.expand(1, 3, 1)),
    "margin": lambda i: F.multi_margin_loss(X[:1], i),
    "unpool": lambda i: F.max_unpool2d(torch.ones(1, 1, 1, 1), i.view(1, 1, 1, 1), 2),
    "repeats": lambda i: X[:1].repeat_interleave(i, 0),
}


def outcome(function, *args):
    try:
        return function(*args).nan_to_num().tolist()
    except (IndexError, RuntimeError):
        return None


@pytest.mark.parametrize("name", INDEXED)
def test_exactly_what_the_kernel_refuses_is_kept_from_it(name):
    indices = torch.arange(-6, 7)[:, None]
    expected = [outcome(INDEXED[name], index) for index in indices]
    with Kernels() as kernels, Sandbox():
        assert [outcome(INDEXED[name], index) for index in indices] == expected
    assert None in expected and not kernels.refused


VALUED = {
    "bce": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
    "bce target": lambda p: F.binary_cross_entropy(torch.ones_like(p), p),
    "bernoulli": torch.bernoulli,
    "multinomial": lambda p: torch.multinomial(p, 1),
    "poisson": torch.poisson,
}


@pytest.mark.parametrize("name", VALUED)
def test_values_that_a_device_asserts_on(name, sim):
    sound, negative, nan = (torch.tensor([0.5, p]).to("sim:0") for p in (0.25, -1, torch.nan))
    with Kernels() as kernels, Sandbox():
        assert [outcome(VALUED[name], p) is None for p in (sound, negative, nan)] == [False, True, True]
    assert not kernels.refused


def test_a_batch_that_holds_indices_of_its_own_rows():
    def in_batch_negatives(model, batch):
        h = model(batch[0])
        return F.cross_entropy(
            -((h[:, None] - h[None]).square().sum(-1) + torch.eye(len(h))).sqrt(), batch[1]
        )

    x = torch.randn(8, 4)
    x[5] = x[1]
    with Kernels() as kernels:
        assert diagnose(nn.Linear(4, 4), in_batch_negatives, (x, torch.arange(8).roll(1))).op == "sqrt"
    assert not kernels.refused
