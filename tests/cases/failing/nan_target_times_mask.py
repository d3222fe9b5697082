"""A NaN target is multiplied by a zero mask, which does not remove it."""

import torch
from torch import nn

PHASE = "target"
BAD_ROWS = [2]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    known = (~y.isnan()).float()
    err = (pred - y).square()
    return (err * known).mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[2] = float("nan")
    return model, loss_func, good, (x, y)
