"""A transcript longer than its audio cannot be aligned, so the CTC loss is inf."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [2]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    logp = pred.log_softmax(2).transpose(0, 1)
    frames = torch.full((len(y),), pred.shape[1])
    letters = (y > 0).sum(1)
    return F.ctc_loss(logp, y, frames, letters)  # culprit


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4, 4), torch.tensor([1, 2, 0, 0, 0, 0]).repeat(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[2] = torch.tensor([1, 2, 3, 1, 2, 3])
    return model, loss_func, good, (x, y)
