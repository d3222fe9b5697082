"""A silent clip has zero power, where sqrt has an infinite slope."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        power = self.fc(x).square().sum(1, keepdim=True)
        return power.sqrt()  # culprit


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[1] = 0
    return model, loss_func, good, (x, y)
