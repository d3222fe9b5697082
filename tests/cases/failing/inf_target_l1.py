"""A log-depth target is -inf; the L1 loss is inf while its gradients stay finite."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "target"
BAD_ROWS = [5]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    return F.l1_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[5] = float("-inf")
    return model, loss_func, good, (x, y)
