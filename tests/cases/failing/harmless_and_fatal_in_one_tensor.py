"""A harmless -inf and a fatal inf share one tensor, and only the fatal half reaches the loss."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [5]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        h = x * self.gain
        unused = (0 * h.detach()[:, :2]).log()
        used = h[:, 2:].exp()  # culprit
        return torch.cat([unused, used], 1)[:, 2:]


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.rand(8, 4) + 0.1, torch.rand(8, 2)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[5] = 200
    return model, loss_func, good, (x, y)
