"""A deliberately masked action has p = 0 and log p = -inf, and the entropy multiplies them."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [2]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, banned):
        return self.fc(x).masked_fill(banned, float("-inf"))


def loss_func(pred, y):
    logp = pred.log_softmax(1)
    p = logp.exp()
    terms = p * logp  # culprit
    return F.nll_loss(logp, y) + 0.01 * terms.sum(1).mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x, banned, y = torch.randn(8, 4), torch.zeros(8, 3, dtype=torch.bool), torch.randint(2, (8,))
    good = (x, banned, y)
    x, banned, y = (t.clone() for t in good)
    banned[2, 2] = True
    return model, loss_func, good, (x, banned, y)
