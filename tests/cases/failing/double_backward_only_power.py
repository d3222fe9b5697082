"""A 1.5 power has an infinite second derivative at zero, which only a gradient penalty reaches."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [7]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        x = x.detach().requires_grad_()
        size = self.fc(x).abs()
        energy = size.pow(1.5)  # culprit
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return force


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 4)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[7] = 0
    return model, loss_func, good, (x, y)
