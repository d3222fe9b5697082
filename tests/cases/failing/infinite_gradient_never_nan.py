"""The gradient is inf but never NaN, so the NaN first appears inside the optimiser."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        offset = self.shift - self.shift.detach()
        h = x + offset
        return h.sqrt()  # culprit


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.rand(8, 4) + 0.1, torch.rand(8, 4)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[0, 1] = 0
    return model, loss_func, good, (x, y)
