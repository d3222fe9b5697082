"""A NaN input is filtered from the output by where, so the loss is finite but the weight gradient is NaN."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "input"
BAD_ROWS = [7]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        h = self.fc(x)
        return torch.where(h.isnan(), 0.0, h)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[7, 0] = float("nan")
    return model, loss_func, good, (x, y)
