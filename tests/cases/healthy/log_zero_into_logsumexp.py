"""A zero prior becomes -inf and is absorbed by logsumexp."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.register_buffer("prior", torch.tensor([0.5, 0.5, 0.0]))

    def forward(self, x):
        return self.fc(x) + self.prior.log()


def loss_func(pred, y):
    return F.mse_loss(pred.logsumexp(1, keepdim=True), y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    return model, loss_func, (x, y)
