"""A float16 overflow reaches BatchNorm and ruins its running statistics even if the step is skipped."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [4]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 8)
        self.bn = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.float16):
            h = self.fc(x)  # culprit
        return self.head(self.bn(h.float()))


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[4, 0] = 2e5
    return model, loss_func, good, (x, y)
