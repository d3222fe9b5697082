"""Probabilities passed as the target of kl_div underflow to zero: a finite loss, but NaN gradients."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    student = pred.softmax(1)
    teacher = y.log_softmax(1)
    return F.kl_div(teacher, student, reduction="batchmean")  # culprit


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 3)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3] *= 1e4
    return model, loss_func, good, (x, y)
