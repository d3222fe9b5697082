"""Small steps to probe, and a way to see every batch that they were given."""

import torch
from torch import nn

from fastnan import probe
from fastnan.tensors.nested import copy_to_cpu


def mlp(inputs, outputs, **parameters):
    model = nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))
    for name, values in parameters.items():
        setattr(model, name, nn.Parameter(values))
    return model


def rotations(count):
    matrices = torch.randn(count, 3, 3)
    return torch.linalg.matrix_exp(matrices - matrices.mT)


def dice(model, batch):
    pred, mask = model(batch[0]).sigmoid(), batch[1]
    overlap, union = (pred * mask).sum((1, 2, 3)), (pred + mask).sum((1, 2, 3))
    dice = 2 * overlap / union
    return 1 - dice.mean()


def segmentation():
    return nn.Conv2d(3, 1, 3, padding=1), dice, (torch.rand(4, 3, 8, 8), torch.rand(4, 1, 8, 8).round())


def log_of_target(model, batch):
    return (model(batch[0]) - batch[1].log()).square().mean()


def regression(rows=8):
    return mlp(4, 1), log_of_target, (torch.randn(rows, 4), torch.rand(rows, 1) * 9 + 1)


def batches_seen(model, step, batch, **options):
    """Probe, and return the report with a copy of each batch that the step got."""
    seen = []

    def recording(model, batch):
        seen.append(copy_to_cpu(batch))
        return step(model, batch)

    return probe(model, recording, batch, **options), seen
