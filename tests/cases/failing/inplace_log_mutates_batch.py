"""The loss takes log1p of the target in place, so after the step the batch itself looks like bad data."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    y.log1p_()  # culprit
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.rand(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[0] = -1.0
    return model, loss_func, good, (x, y)
