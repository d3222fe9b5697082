"""A division by zero is overwritten afterwards, which repairs the loss but not the gradient."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [6]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x, count):
        rate = self.fc(x) / count  # culprit
        rate[count == 0] = 0
        return rate


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    count = torch.ones(8, 1)
    good = (x, count, y)
    x, count, y = (t.clone() for t in good)
    count[6] = 0
    return model, loss_func, good, (x, count, y)
