"""One missing input value spreads to every row through BatchNorm."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "input"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(4)
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(self.bn(x))


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3, 2] = float("nan")
    return model, loss_func, good, (x, y)
