"""The hand-written backward of a step function overflows exp far below the threshold."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [3]


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        e = torch.exp(-10 * v)
        bump = e / (1 + e).square()
        return grad * bump


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 16)

    def forward(self, x):
        potential = self.fc(x)
        return Step.apply(potential)  # culprit


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = 0.2 * torch.randn(8, 4), torch.rand(8, 16)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3] *= 500
    return model, loss_func, good, (x, y)
