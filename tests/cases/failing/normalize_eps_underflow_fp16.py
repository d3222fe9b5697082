"""The default epsilon of normalize is zero in float16, so a zero vector gives 0/0."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        h = self.fc(x).half()
        unit = F.normalize(h, dim=1)  # culprit
        return unit.float()


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 4)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[1] = 0
    return model, loss_func, good, (x, y)
