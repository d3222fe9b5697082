"""A slightly non-unit target direction pushes the cosine above 1 and acos returns NaN."""

import torch
from torch import nn

PHASE = "forward"
BAD_ROWS = [5]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        angle = x[:, :1] + 0.01 * self.fc(x).tanh()
        return torch.cat([angle.cos(), angle.sin()], 1)


def loss_func(pred, y):
    cos = (pred * y).sum(1)
    err = torch.acos(cos)  # culprit
    return err.mean()


def build():
    torch.manual_seed(0)
    model = Net()
    x = torch.randn(8, 4)
    y = torch.stack([(x[:, 0] + 1).cos(), (x[:, 0] + 1).sin()], 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    y[5] = 1.001 * torch.stack([x[5, 0].cos(), x[5, 0].sin()])
    return model, loss_func, good, (x, y)
