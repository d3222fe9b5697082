"""An exponential gate overflows, and the inf is kept in a hidden state that outlives the batch."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [5]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 16)
        self.head = nn.Linear(16, 1)
        self.state = torch.zeros(1, 16)

    def forward(self, x):
        carried = 0.5 * self.state.to(x.device)
        gate = self.gate(x).exp()  # culprit
        h = carried + gate
        self.state = h.detach().mean(0, keepdim=True)
        return self.head(h)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    good = (x, y)
    x, y = (t.clone() for t in good)
    x[5] *= 1e3
    return model, loss_func, good, (x, y)
