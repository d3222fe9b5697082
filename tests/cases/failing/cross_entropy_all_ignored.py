"""Every label is the ignore index, so the mean cross entropy is NaN (gradients stay finite)."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    return F.cross_entropy(pred, y, ignore_index=-100)  # culprit


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    good = (x, y)
    x, y = (t.clone() for t in good)
    y.fill_(-100)
    return model, loss_func, good, (x, y)
