"""scikit-learn's diabetes and digits under SGD, with three rows that hold -99999 for "missing"."""

from functools import partial

import torch
from fastai.callback.schedule import ParamScheduler, SchedExp
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from sklearn.datasets import load_diabetes, load_digits
from torch.nn.functional import mse_loss

from tests.runtime.healthy_fits import net, table
from tests.runtime.learners import learner_on_rows

SETS = {"diabetes": (load_diabetes, (10, 64, 1), 0.02), "digits": (load_digits, (64, 64, 64, 10), 0.1)}


def sgd_learner(name, seed, n_sentinels=0):
    """The Learner, and the items that hold a sentinel."""
    load, sizes, rate = SETS[name]
    torch.manual_seed(seed)
    x, y = (part.clone() for part in table(load))
    n_train = len(x) * 4 // 5
    model, items = net(*sizes), sorted(torch.randperm(n_train)[:n_sentinels].tolist())
    x[items, torch.randint(x.shape[1], (n_sentinels,))] = -99999
    loss_func = mse_loss if y.is_floating_point() else CrossEntropyLossFlat()
    learn = learner_on_rows(x[:n_train], y[:n_train], model, loss_func, 32, valid=[x[n_train:], y[n_train:]])
    learn.dls.train.rng.seed(seed)
    learn.opt_func, learn.lr = SGD, rate
    return learn, items


def fit_at_a_growing_rate(seed, *callbacks, epochs=10):
    """Digits under SGD with momentum 0.9, at a rate that grows from 0.01 to 3."""
    learn, _ = sgd_learner("digits", seed)
    learn.opt_func = partial(SGD, mom=0.9)
    learn.fit(epochs, cbs=[ParamScheduler({"lr": SchedExp(0.01, 3)}), *callbacks])
    return learn
