"""A missing depth of zero is inverted in place through a view, so the base tensor silently gets inf."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        feats = x.clone()
        depth = feats[:, 0]
        depth.reciprocal_()  # culprit
        return self.fc(feats)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.rand(8, 4) + 1, torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3, 0] = 0
    return model, loss_func, good, (x, y)
