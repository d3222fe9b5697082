"""Softmax underflows to zero on a very confident row and a separate log makes it -inf."""

import torch
from torch import nn

PHASE = "forward"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    probs = pred.softmax(1)
    logp = probs.log()  # culprit
    return -(y * logp).sum(1).mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.rand(8, 3).softmax(1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3] *= 1e4
    return model, loss_func, good, (x, y)
