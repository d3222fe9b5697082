"""The tanh correction uses the rescaled action, so a saturated action makes the log argument negative."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [7]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        action = 2.0 * self.fc(x).tanh()
        correction = torch.log(1 - action * action + 1e-6)  # culprit
        return action, correction


def loss_func(pred, y):
    action, correction = pred
    return F.mse_loss(action, y) - 0.1 * correction.mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = 0.1 * torch.randn(8, 4), torch.randn(8, 2)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[7] *= 1e3
    return model, loss_func, good, (x, y)
