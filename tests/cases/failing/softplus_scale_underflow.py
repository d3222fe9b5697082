"""Softplus of a very negative number is exactly zero and the Gaussian loss divides by it."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(4, 16)
        self.scale = nn.Linear(4, 16)

    def forward(self, x):
        return self.mean(x), F.softplus(self.scale(x))


def loss_func(pred, y):
    mean, scale = pred
    z = (y - mean) / scale  # culprit
    log_scale = torch.log(scale + 1e-8)
    return (0.5 * z * z + log_scale).mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 16)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[0] *= 1e5
    return model, loss_func, good, (x, y)
