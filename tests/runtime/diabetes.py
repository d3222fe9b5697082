"""scikit-learn's diabetes data, standardised, and a 10-64-1 MLP on it."""

import torch
from fastai.optimizer import SGD
from sklearn.datasets import load_diabetes
from torch import nn

from tests.runtime.learners import learner_on_rows

N_TRAIN = 352


def diabetes_learner(seed=0, bs=16, dirty_share=0.0):
    torch.manual_seed(seed)
    x, y = (
        torch.tensor(part, dtype=torch.float32).reshape(442, -1) for part in load_diabetes(return_X_y=True)
    )
    order = torch.randperm(len(x))
    x, y = (((part - part.mean(0)) / part.std(0))[order] for part in (x, y))
    model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))
    dirty = torch.randperm(N_TRAIN)[: round(dirty_share * N_TRAIN)]
    x[dirty, dirty % 10] = torch.nan
    learn = learner_on_rows(x[:N_TRAIN], y[:N_TRAIN], model, bs=bs, valid=[x[N_TRAIN:], y[N_TRAIN:]])
    learn.opt_func = SGD
    return learn


def valid_loss(learn):
    return learn.recorder.values[-1][1]
