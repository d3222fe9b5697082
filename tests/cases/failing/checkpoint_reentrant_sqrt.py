"""A sqrt at zero sits inside a reentrant gradient checkpoint."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PHASE = "backward"
BAD_ROWS = [4]


def radius(h):
    power = h.square().sum(1, keepdim=True)
    return power.sqrt()  # culprit


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        h = self.fc(x)
        return checkpoint(radius, h, use_reentrant=True)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[4] = 0
    return model, loss_func, good, (x, y)
