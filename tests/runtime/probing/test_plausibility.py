"""Every batch that the step is given keeps to what the healthy one shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn

from fastnan import probe
from tests.runtime.probing.losses import boxes
from tests.runtime.probing.support import batches_seen, mlp, rotations


def is_one(values):
    return (values - 1).abs() < 1e-3


def covariances():
    factors = randn(8, 3, 3)
    return factors @ factors.mT + torch.eye(3)


def symmetric_mask():
    links = rand(8, 5, 5) > 0.6
    return links | links.mT


DOMAINS = {
    "not negative": (lambda: rand(8, 3) * 9, lambda t: t >= 0),
    "not positive": (lambda: -rand(8, 3) * 9, lambda t: t <= 0),
    "0 to 1": (lambda: rand(8, 2, 6, 6), lambda t: (t >= 0) & (t <= 1)),
    "-1 to 1": (lambda: randn(8, 3).tanh(), lambda t: t.abs() <= 1),
    "binary": (lambda: rand(8, 5).round(), lambda t: (t == 0) | (t == 1)),
    "signs": (lambda: randn(8, 5).sign(), lambda t: t.abs() == 1),
    "counts": (lambda: randint(7, (8, 3)).float(), lambda t: (t.frac() == 0) & (t >= 0) & (t < 7)),
    "categories by column": (
        lambda: torch.stack([randint(2, (8,)), randint(40, (8,)), torch.zeros(8).long()], 1),
        lambda t: (t >= 0) & (t < torch.tensor([2, 40, 1])),
    ),
    "unit norm": (lambda: F.normalize(randn(8, 3)), lambda t: is_one(t.norm(dim=1))),
    "in a ball": (lambda: F.normalize(randn(8, 3)) * rand(8, 1), lambda t: t.norm(dim=1) < 1.001),
    "soft labels": (lambda: randn(8, 4).softmax(1), lambda t: (t >= 0) & is_one(t.sum(1, True))),
    "soft maps": (lambda: randn(8, 3, 5, 5).softmax(1), lambda t: (t >= 0) & is_one(t.sum(1, True))),
    "one-hot": (lambda: torch.eye(4).repeat(2, 1), lambda t: is_one(t.sum(1))),
    "log-probabilities": (lambda: randn(8, 4).log_softmax(1), lambda t: is_one(t.exp().sum(1))),
    "rotations": (lambda: rotations(8), lambda t: is_one(t.det()) & is_one((t @ t.mT).norm(dim=2).amax(1))),
    "covariances": (covariances, lambda t: torch.linalg.eigvalsh(t) > 0),
    "undirected graphs": (symmetric_mask, lambda t: t == t.mT),
    "boxes": (lambda: boxes(8), lambda t: t[:, 2:] >= t[:, :2]),
    "times": (lambda: (rand(8, 6) * 9).sort().values, lambda t: t.diff() >= 0),
    "homogeneous points": (lambda: F.pad(randn(8, 3), (0, 1), value=1), lambda t: t[:, 3] == 1),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_a_tensor_keeps_to_its_domain(name):
    make, holds = DOMAINS[name]
    data = make()

    def step(model, batch):
        # The prediction has the tensor's shape, and the log invites steering.
        errors = model(batch[0]).view(batch[1].shape) - batch[1].float()
        return (errors.square() + 1).log().mean()

    report, seen = batches_seen(mlp(4, data[0].numel()), step, (randn(8, 4), data))
    assert not report, report
    assert all(
        holds(tensor).all() and tensor.isfinite().all() and tensor.dtype == data.dtype for _, tensor in seen
    )
    assert sum(not torch.equal(tensor, data) for _, tensor in seen) > 2


def test_missing_values_do_not_spread():
    target = randn(8, 2)
    target[::3, 1] = torch.nan

    def step(model, batch):
        known = ~batch[1].isnan()
        return (model(batch[0])[known] - batch[1][known]).square().sum()

    report, seen = batches_seen(mlp(4, 2), step, (randn(8, 4), target))
    assert not report and not any((y.isnan() & ~target[: len(y)].isnan()).any() for _, y in seen)


def test_targets_are_ignored_only_where_the_batch_or_the_code_shows_that_they_can_be():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    x, labels = randn(8, 4), randint(3, (8,))
    assert not probe(mlp(4, 3), step, (x, labels))
    labels[2] = -100
    (finding,) = probe(mlp(4, 3), step, (x, labels))
    assert (finding.batch[1] == -100).all() and "ignored" in finding.diagnosis.cause


def test_torchs_default_ignore_index_counts_where_a_loss_was_built_with_it():
    plain_loss = nn.CrossEntropyLoss()
    token_loss = nn.CrossEntropyLoss(ignore_index=-100)
    batch = randn(8, 4), randint(3, (8,))
    assert not probe(mlp(4, 3), lambda model, batch: plain_loss(model(batch[0]), batch[1]), batch)
    assert probe(mlp(4, 3), lambda model, batch: token_loss(model(batch[0]), batch[1]), batch)


def test_an_index_that_the_step_puts_out_of_range_is_refused():
    def step(model, batch):
        return model(batch - 1).sum()

    report = probe(nn.Embedding(5, 2), step, randint(1, 6, (8, 3)))
    assert not report and all("out of bounds" in error for error in report.rejected) and report.rejected


def test_scaffolding_is_left_alone():
    batch = {
        "tokens": randint(9, (11,)),
        "offsets": torch.tensor([0, 3, 4, 9]),
        "causal": torch.ones(6, 6).tril().bool(),
        "y": randn(4, 2),
    }

    def step(model, batch):
        return F.mse_loss(model(batch["tokens"], batch["offsets"]), batch["y"]) / batch["causal"].sum(1).min()

    report, seen = batches_seen(nn.EmbeddingBag(9, 2), step, batch)
    assert not report, report
    assert all(torch.equal(b["offsets"], batch["offsets"][: len(b["y"])]) for b in seen)
