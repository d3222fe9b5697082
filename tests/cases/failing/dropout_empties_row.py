"""Dropout removes a sparse row's only feature on about half the draws, and the row is divided by its sum."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [2]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)
        self.fc = nn.Linear(48, 1)

    def forward(self, x):
        kept = self.drop(x)
        share = kept / kept.sum(1, keepdim=True)  # culprit
        return self.fc(share)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.rand(8, 48) + 0.1, torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[2, 1:] = 0
    torch.manual_seed(53)  # the first three forward calls drop that feature, the fourth keeps it
    return model, loss_func, good, (x, y)
