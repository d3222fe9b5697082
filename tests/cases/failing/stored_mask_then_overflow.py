"""A -inf mask kept in a buffer is harmless; the exp added to it overflows."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.register_buffer("mask", torch.tensor([0, 0, 0, float("-inf")]))

    def forward(self, x):
        h = x * self.gain
        scores = h + self.mask
        boost = h.exp()  # culprit
        return (scores + boost).softmax(1)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.rand(8, 4) + 0.1, torch.rand(8, 4)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3] = 200
    return model, loss_func, good, (x, y)
