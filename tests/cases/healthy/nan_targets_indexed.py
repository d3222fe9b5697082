"""Missing targets are NaN and are removed by indexing before any arithmetic."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    known = ~y.isnan()
    return F.mse_loss(pred[known], y[known])


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 2)
    y[::3, 1] = float("nan")
    return model, loss_func, (x, y)
