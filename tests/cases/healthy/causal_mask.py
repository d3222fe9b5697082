"""A causal -inf mask is made by one module and consumed by a softmax module."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(4, 4)
        self.softmax = nn.Softmax(-1)
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        future = torch.full((5, 5), float("-inf")).triu(1)
        scores = self.qk(x) @ x.transpose(1, 2) + future
        return self.out(self.softmax(scores) @ x).mean(1)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 5, 4), torch.randn(8, 1)
    return model, loss_func, (x, y)
