"""The models that the run-time benchmarks train, on random data that is already in memory."""

import torch
from fastai.losses import CrossEntropyLossFlat
from torch import nn
from torchvision.models import resnet18

from tests.runtime.learners import learner_on

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class SmallTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 128)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)
        self.head = nn.Linear(128, 10)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)).mean(1))


def tabular_mlp():
    hidden = [
        part
        for sizes in ((64, 200), (200, 100))
        for part in (nn.Linear(*sizes), nn.ReLU(), nn.BatchNorm1d(sizes[1]))
    ]
    return nn.Sequential(*hidden, nn.Linear(100, 2))


WORKLOADS = {
    "ResNet-18, 32x3x64x64": lambda: (resnet18(num_classes=10), torch.randn(32, 3, 64, 64)),
    "transformer, 4x128, 32x64 tokens": lambda: (SmallTransformer(), torch.randint(1000, (32, 64))),
    "MLP 64-200-100-2, 256 rows": lambda: (tabular_mlp(), torch.randn(256, 64)),
}


def learner_for(name, steps):
    """A Learner with Adam, no progress bar and no validation, so that little but the steps is timed."""
    torch.manual_seed(0)
    model, x = WORKLOADS[name]()
    batch = (x.to(DEVICE), torch.randint(2, (len(x),), device=DEVICE))
    learn = learner_on([batch] * steps, model, CrossEntropyLossFlat())
    learn.dls.loaders[0].device = DEVICE
    learn.dls.loaders[1].batches.clear()
    return learn


def fit(learn, *callbacks):
    learn.fit(1, 1e-5, cbs=list(callbacks))
