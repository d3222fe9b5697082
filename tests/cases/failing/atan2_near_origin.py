"""The phase of a near-silent bin has a squared radius so small that its reciprocal overflows."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [5]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        re, im = self.fc(x).chunk(2, 1)
        return torch.atan2(im, re)  # culprit


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[5] *= 1e-20
    return model, loss_func, good, (x, y)
