"""Under float16 autocast a feed-forward output passes 65504."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 16)
        self.down = nn.Linear(16, 4)
        self.norm = nn.LayerNorm(4)
        nn.init.constant_(self.down.weight, 8.0)

    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.float16):
            h = self.up(x).relu()
            h = self.down(h)  # culprit
        return self.norm(h.float() + x)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 4)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[3] = 1e4
    return model, loss_func, good, (x, y)
