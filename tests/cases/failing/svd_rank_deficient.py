"""Several zero singular values make the gradient of the nearest rotation undefined."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 9, bias=False)

    def forward(self, x):
        m = self.fc(x).view(-1, 3, 3)
        u, _, vh = torch.linalg.svd(m)  # culprit
        return u @ vh


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 3, 3)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[0] = 0
    return model, loss_func, good, (x, y)
