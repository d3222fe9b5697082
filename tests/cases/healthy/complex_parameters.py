"""Parameters and gradients are complex, and the output is clamped to an infinite bound."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 1, dtype=torch.cfloat))

    def forward(self, x):
        h = (x.to(torch.cfloat) @ self.w.conj()).abs()
        return torch.minimum(h, torch.tensor(float("inf")))


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    return model, loss_func, (x, y)
