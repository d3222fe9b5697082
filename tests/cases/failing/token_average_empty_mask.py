"""Truncation leaves a row with no supervised token and its average divides by zero."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [4]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x).transpose(1, 2)


def loss_func(pred, y):
    total = F.cross_entropy(pred, y, reduction="none").sum(1)
    count = (y != -100).sum(1)
    per_row = total / count  # culprit
    return per_row.mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 5, 4), torch.randint(3, (8, 5))
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[4] = -100
    return model, loss_func, good, (x, y)
