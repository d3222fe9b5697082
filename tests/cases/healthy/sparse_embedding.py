"""The embedding gradient is a sparse tensor, and padding is masked with -inf before max pooling."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(10, 4, sparse=True)
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        h = self.emb(x).masked_fill((x == 0)[..., None], float("-inf"))
        return self.fc(h.amax(1))


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randint(1, 10, (8, 3)), torch.randn(8, 1)
    x[::2, 2] = 0
    return model, loss_func, (x, y)
