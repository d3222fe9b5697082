"""No pixel is an edge, so the edge term is the mean of an empty tensor (gradients stay finite)."""

import torch
import torch.nn.functional as F
from torch import nn

PHASE = "forward"
BAD_ROWS = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 6)

    def forward(self, x):
        return self.fc(x)


def loss_func(pred, y):
    per_pixel = F.binary_cross_entropy_with_logits(pred, y, reduction="none")
    edges = per_pixel[y > 0]
    edge_term = edges.mean()  # culprit
    return per_pixel.mean() + edge_term


def build():
    torch.manual_seed(0)
    model = Net()
    x, y = torch.randn(8, 4), (torch.rand(8, 6) > 0.5).float()
    good = (x, y)
    x, y = (t.clone() for t in good)
    y.zero_()
    return model, loss_func, good, (x, y)
