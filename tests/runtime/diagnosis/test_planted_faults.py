"""A fault planted at a random place in a generated model, among harmless masks, is the one blamed."""

import random

import pytest
import torch
from torch import nn

from fastnan.diagnosis import diagnose

ROWS, WIDTH = 6, 8
# Each keeps `h` and its gradient finite. `hide` marks some columns, and `stored` is -inf there.
HARMLESS = [
    ["h = self.fc(h).tanh()"],
    ["h = self.norm(h)"],
    ["h = self.drop(h) + 0.1"],
    ["s = h.masked_fill(hide, -inf)", "h = h + s.softmax(1)"],
    ["s = h + self.stored", "h = h - s.logsumexp(1, keepdim=True)"],
    ["s = (~hide).float().log()", "h = h + (h + s).log_softmax(1).exp()"],
    ["s = torch.where(hide, inf, h)", "h = h - s.amin(1, keepdim=True) + 0.1"],
    ["s = 1 / (~hide).float()", "s[s.isinf()] = 0.5", "h = h * s"],
    ["s = (h.detach() * ~hide) / ~hide", "h = h + s.nan_to_num()"],
    ["s = torch.cat([(0 * h.detach()).log(), h], 1)", "h = s[:, 8:]"],
    ["s = torch.where(hide, nan, h)", "h = h + s[:, ~hide].mean(1, keepdim=True)"],
]
# `bad` is 1 in the rows at fault and 0 elsewhere. The phase, then the line.
FAULTS = [
    ("forward", "f = ((h.abs() + 1) * (1 - bad)).log()"),
    ("forward", "f = (h.abs() + 1 - 1e3 * bad).sqrt()"),
    ("forward", "f = h / (1 - bad)"),
    ("forward", "f = (h.tanh() + 200 * bad).exp()"),
    ("forward", "f = (0.5 * h.tanh() + 2 * bad).acos()"),
    ("forward", "f = (h * (1 - bad)) / (1 - bad)"),
    ("forward", "f = h.masked_fill(bad.bool(), -inf).softmax(1)"),
    ("backward", "f = ((h.square() + 1) * (1 - bad)).sqrt()"),
    ("backward", "f = torch.where(bad.bool(), 0, h / (1 - bad))"),
]


class Generated(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.2)
        self.hide = torch.arange(WIDTH) % 3 == 0
        self.register_buffer("stored", torch.zeros(WIDTH).masked_fill(self.hide, -torch.inf))
        source = "\n    ".join(["def body(self, h, bad, hide):", *lines, "return h"])
        names = {"torch": torch, "inf": torch.inf, "nan": torch.nan}
        exec(compile(source, "generated.py", "exec"), names)
        self.body = names["body"]

    def forward(self, x, bad):
        return self.body(self, self.fc(x), bad, self.hide)


def step(model, batch):
    return model(*batch).square().mean()


@pytest.mark.parametrize("seed", range(60))
def test_the_planted_line_is_blamed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    before, after = (
        [line for block in rng.choices(HARMLESS, k=rng.randint(0, 5)) for line in block] for _ in range(2)
    )
    phase, fault = rng.choice(FAULTS)
    model = Generated([*before, fault, "h = self.fc(f).tanh() + f", *after])
    rows = tuple(sorted(rng.sample(range(ROWS), rng.randint(1, 3))))
    x, bad = torch.randn(ROWS, WIDTH), torch.zeros(ROWS, 1)
    assert diagnose(model, step, (x, bad)) is None
    bad[list(rows)] = 1
    found = diagnose(model, step, (x, bad))
    assert (found.phase, found.file, found.line, found.rows) == (phase, "generated.py", len(before) + 2, rows)
