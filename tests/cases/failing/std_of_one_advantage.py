"""Only one advantage is valid, its std is NaN, and the epsilon after it cannot help."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    valid = y[:, 1] > 0
    adv = y[valid, 0]
    spread = adv.std()  # culprit
    adv = (adv - adv.mean()) / (spread + 1e-8)
    return -(F.logsigmoid(pred[valid, 0]) * adv).mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.stack([torch.randn(8), torch.ones(8)], 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[1:, 1] = 0
    return model, loss_func, good, (x, y)
