"""Small models for the tests of the diagnosis, and a way to state what a diagnosis should find."""

import inspect
from dataclasses import dataclass

import torch
from torch import nn

from fastnan.diagnosis import diagnose

INF, NAN = float("inf"), float("nan")


class Net(nn.Module):
    """A model made of one function and the given parts. Its `fc` has no bias, so a zero row stays zero."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.fc = nn.Linear(4, 4, bias=False)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mse_step(model, batch):
    return nn.functional.mse_loss(model(*batch[:-1]), batch[-1])


def mean_step(model, batch):
    return model(*batch).mean()


def data(*shape, zero=(), rows=8):
    """Random inputs and targets, with the given rows of the inputs set to zero."""
    x, y = torch.randn(rows, *shape, 4), torch.randn(rows, *shape, 4)
    x[list(zero)] = 0
    return x, y


def marked_line(function, marker="# culprit"):
    """The number of the line in a function or class that ends with the marker."""
    lines, first = inspect.getsourcelines(function)
    return next((first + i for i, text in enumerate(lines) if text.rstrip().endswith(marker)), None)


@dataclass(frozen=True)
class Case:
    """A function that builds a failing step, and the right diagnosis of it."""

    build: object
    phase: str
    rows: tuple
    words: str

    def diagnose(self):
        torch.manual_seed(0)
        model, batch, *step = self.build()
        return diagnose(model, step[0] if step else mse_step, batch)


class Cases(dict):
    """Collects cases by name. Each returns a model, a batch and, unless it is `mse_step`, a step."""

    def add(self, phase, rows, words):
        def register(build):
            self[build.__name__] = Case(build, phase, tuple(rows), words)

        return register
