"""An unreachable state has only -inf scores; the loss is finite but logsumexp's gradient is NaN."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "backward"
BAD_ROWS = [2]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 6)

    def forward(self, x, blocked):
        scores = self.fc(x).view(-1, 2, 3)
        scores = scores + torch.where(blocked, float("-inf"), 0.0)
        per_state = scores.logsumexp(2)  # culprit
        return per_state.logsumexp(1, keepdim=True)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    blocked = torch.zeros(8, 2, 3, dtype=torch.bool)
    blocked[:, :, 0] = True
    good = (x, blocked, y)
    x, blocked, y = (t.clone() for t in good)
    blocked[2, 1] = True
    return model, loss_func, good, (x, blocked, y)
