"""A box with swapped corners has a negative width whose log spoils one term of a dict of losses."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [6]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls = nn.Linear(4, 1)
        self.box = nn.Linear(4, 1)

    def forward(self, x):
        return {"cls": self.cls(x)[:, 0], "box": self.box(x)[:, 0]}


def loss_func(pred, y):
    width = y[:, 1] - y[:, 0]
    log_width = width.log()  # culprit
    parts = {
        "cls": F.softplus(-pred["cls"]).mean(),
        "box": F.smooth_l1_loss(pred["box"], log_width),
    }
    return sum(parts.values())


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.rand(8, 2) + torch.tensor([0.0, 2.0])
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[6] = y[6].flip(0)
    return model, loss_func, good, (x, y)
