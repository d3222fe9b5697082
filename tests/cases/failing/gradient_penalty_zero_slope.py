"""A dead critic has a zero input gradient, and the penalty's sqrt fails in the second backward."""

import torch
from torch import nn

PHASE = "backward"
BAD_ROWS = [1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 32, bias=False), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x):
        x = x.detach().requires_grad_()
        score = self.critic(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score, slope


def loss_func(pred, y):
    score, slope = pred
    squared = slope.square().sum(1)
    norm = squared.sqrt()  # culprit
    return (score * y).mean() + (norm - 1).square().mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[1] = 0
    return model, loss_func, good, (x, y)
