"""A harmless causal -inf mask comes first; the real cause is a later log of zero energy."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [5]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(4, 4, bias=False)
        self.out = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        scores = self.qk(x) @ x.transpose(1, 2)
        future = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
        scores = scores.masked_fill(future, float("-inf"))
        mixed = scores.softmax(-1) @ x
        energy = self.out(mixed).square().sum((1, 2))
        level = energy.log()  # culprit
        return level[:, None]


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 5, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[5] = 0
    return model, loss_func, good, (x, y)
