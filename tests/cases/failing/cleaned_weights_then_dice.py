"""Infinite weights of absent classes are zeroed on purpose; an unlabelled image then makes Dice 0/0."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x).softmax(2)


def loss_func(pred, y):
    weight = 1 / y.sum(1)
    weight[weight.isinf()] = 0
    overlap = (weight * (pred * y).sum(1)).sum(1)
    size = (weight * (pred + y).sum(1)).sum(1)
    dice = overlap / size  # culprit
    return 1 - 2 * dice.mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 6, 4), F.one_hot(torch.randint(2, (8, 6)), 3).float()
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[1] = 0
    return model, loss_func, good, (x, y)
