"""One parameter never gets a gradient, and a best-so-far buffer starts at inf."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)
        self.spare = nn.Linear(4, 1)
        self.register_buffer("best", torch.tensor(float("inf")))

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    return model, loss_func, (x, y)
