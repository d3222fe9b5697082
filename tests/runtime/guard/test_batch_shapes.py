"""Batches as people build them, from the loader through the guard to an incident file."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fastnan import Guard, load_incident
from fastnan.tensors.nested import copy_to_cpu, holds_nonfinite, tensors_in
from tests.runtime.batches import SEPARABLE, TIED, images, labels, samples

EVERY = SEPARABLE | TIED


def step(model, batch):
    floats = [tensor for tensor in tensors_in(batch) if tensor.is_floating_point()]
    loss = sum(model(tensor.reshape(-1, 1).clone()).square().mean() for tensor in floats)
    for tensor in floats:
        tensor.zero_()
    return loss


def guarded(collate, bs=4, **settings):
    model = nn.Linear(1, 1)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0), **settings)
    order = [0, 2, 4, 6, 7, 1, 5, 3]
    for batch in guard.epoch(DataLoader(samples(8, bad=[1]), bs, sampler=order, collate_fn=collate)):
        guard.backward(step, copy_to_cpu(batch))  # the step writes to it
    return guard


@pytest.mark.parametrize("name", EVERY)
def test_the_item_is_named_and_the_batch_is_kept(name, tmp_path):
    guard = guarded(EVERY[name], save_dir=tmp_path)
    found, saved = guard.incidents[0].diagnosis, load_incident(next(tmp_path.iterdir()))
    assert (found.phase, found.rows, found.items) == ("input", (1,), (1,))
    assert holds_nonfinite(guard.last_batch.inputs)
    assert type(saved.batch) is type(EVERY[name](samples(4))) and saved.replay(nn.Linear(1, 1), step) == found


def test_a_list_of_samples_is_one_input():
    inputs, targets, _ = guarded(list).last_batch
    assert len(inputs[0]) == 4 and targets == ()


def test_rows_in_doubt_are_said_to_be_unless_their_items_settle_it():
    def collate(rows):
        return images(rows), labels(rows)

    with_items = guarded(collate, bs=3).incidents[0].diagnosis
    assert (with_items.rows, with_items.items) == ((2,), (1,))
    model = nn.Linear(1, 1)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0))
    guard.backward(step, collate(samples(3, bad=[0])))
    assert guard.incidents[0].diagnosis.rows == () and "3 samples, or 3 views" in str(guard.incidents[0])
