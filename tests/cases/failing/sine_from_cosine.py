"""Rounding lifts a cosine just past 1, so sqrt(1 - cos^2) gets a negative argument."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [2]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 256)

    def forward(self, a, b):
        u = F.normalize(self.fc(a).view(len(a), 32, 8), dim=2)
        v = F.normalize(self.fc(b).view(len(b), 32, 8), dim=2)
        cos = (u * v).sum(2)
        sin = torch.sqrt(1 - cos * cos)  # culprit
        return (0.9 * cos - 0.4 * sin).mean(1, keepdim=True)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    a, b, y = torch.randn(8, 4), torch.randn(8, 4), torch.randn(8, 1)
    good = (a, b, y)
    a, b, y = (t.clone() for t in good)
    b[2] = a[2]
    return model, loss_func, good, (a, b, y)
