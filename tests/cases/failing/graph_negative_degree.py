"""The inverse-root degree is cleaned of inf but a negative edge weight makes NaN, which is not cleaned."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = [3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x, adj):
        degree = adj.sum(2)
        inv_root = degree.pow(-0.5)  # culprit
        inv_root[inv_root.isinf()] = 0
        norm = inv_root[:, :, None] * adj * inv_root[:, None]
        return self.fc(norm @ x).mean(1)


def loss_func(pred, y):
    return F.mse_loss(pred, y)


def build():
    torch.manual_seed(0)
    model = Net()
    x, adj, y = torch.randn(8, 3, 4), torch.rand(8, 3, 3), torch.randn(8, 1)
    adj[:, 2] = 0
    good = (x, adj, y)
    x, adj, y = (t.clone() for t in good)
    adj[3, 0, 1] = -5.0
    return model, loss_func, good, (x, adj, y)
