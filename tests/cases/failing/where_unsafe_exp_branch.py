"""The unused exp branch of where overflows and its zero gradient times inf is NaN."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        h = x * self.log_gain.exp()
        soft = h.exp()  # culprit
        return torch.where(h < 0, soft, h + 1)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.rand(8, 4) + 0.1, torch.rand(8, 4)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[0, 2] = 200.0
    return model, loss_func, good, (x, y)
