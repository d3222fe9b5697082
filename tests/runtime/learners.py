"""Small real Learners over fixed batches, and ways to compare them."""

import copy

import torch
import torch.nn.functional as F
from fastai.callback import fp16, progress, schedule  # noqa: F401  (they patch Learner)
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import nn

from fastnan.tensors.nested import map_tensors, tensors_in

NAN = float("nan")


class Batches:
    """Serves fresh copies of fixed batches, and draws no random number."""

    device, n_inp = torch.device("cpu"), None

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (map_tensors(torch.clone, batch) for batch in self.batches)


def learner_on(batches, model=None, loss_func=F.mse_loss, valid=None, bar=False, **kwargs):
    valid = [good_batch(99)] if valid is None and model is None else valid or batches[:1]
    dls = DataLoaders(Batches(batches), Batches(valid))
    dls.n_inp = len(batches[0]) - 1
    learn = Learner(dls, mlp() if model is None else model, loss_func=loss_func, **kwargs)
    return learn if bar else silenced(learn)


def learner_on_rows(
    x, y, model=None, loss_func=F.mse_loss, bs=8, dl_type=DataLoader, valid=None, **dl_kwargs
):
    """A Learner over fastai's own DataLoader, shuffled unless told otherwise."""
    xs = x if isinstance(x, tuple) else (x,)
    train = dl_type(list(zip(*xs, y, strict=True)), bs=bs, **{"shuffle": True, "num_workers": 0, **dl_kwargs})
    train.rng.seed(0)
    valid = valid or [part[:bs].nan_to_num(0, 0, 0) for part in (*xs, y)]
    dls = DataLoaders(train, DataLoader(list(zip(*valid, strict=True)), bs=bs))
    dls.n_inp = len(xs)
    return silenced(Learner(dls, mlp() if model is None else model, loss_func=loss_func))


def silenced(learn):
    learn.logger = lambda row: None
    return learn.remove_cb(progress.ProgressCallback)


def mlp(dropout=0.0, outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, outputs)
    )


def good_batch(seed=0, rows=8):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1, keepdim=True)


def bad_batch(seed=0, row=2, value=NAN):
    x, y = good_batch(seed)
    x[row, 1] = value
    return x, y


def pattern(text):
    """Batches from text such as "..x.": a dot is healthy, an x has a NaN input."""
    return [bad_batch(seed) if mark == "x" else good_batch(seed) for seed, mark in enumerate(text)]


def without_bad(text):
    return [batch for batch, mark in zip(pattern(text), text, strict=True) if mark == "."]


def kinked_loss(pred, y):
    """Finite everywhere, but with a NaN gradient where a target is exactly 0."""
    return F.mse_loss(pred, y) + 0.01 * (pred * y).square().sqrt().mean()


def normal_loss(pred, y):
    """Raises, where another loss would be NaN."""
    return -torch.distributions.Normal(pred, 1.0, validate_args=True).log_prob(y).mean()


def kinked_batch(seed=0, row=2):
    x, y = good_batch(seed)
    y[row] = 0
    return x, y


def training_state(learn):
    """A copy of everything that a batch could leave a trace in."""
    held = [
        [v for v in vars(module).values() if isinstance(v, torch.Tensor | list)]
        for module in learn.model.modules()
    ]
    state = {
        "model": dict(learn.model.state_dict()),
        "attributes": tensors_in(held),
        "gradients": [parameter.grad for parameter in learn.model.parameters()],
        "optimizer": learn.opt.state_dict()["state"],
        "losses": [float(loss) for loss in learn.recorder.losses],
    }
    return copy.deepcopy(map_tensors(lambda tensor: tensor.detach().to_dense().resolve_conj().clone(), state))


def assert_identical(first, second):
    first, second = (training_state(one) if isinstance(one, Learner) else one for one in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def on(event, function, order=100):
    """A callback that runs `function(learn)` at one event of training batches."""
    callback = Callback(**{event: lambda self: function(self.learn)})
    callback.order, callback.run_valid = order, False
    return callback


def run_mixed_precision_on_cpu(monkeypatch):
    """fastai hard-codes CUDA. This keeps the real autocast and the real scaler."""
    monkeypatch.setattr(fp16, "autocast", lambda *_, **kwargs: torch.autocast("cpu", **kwargs))
    monkeypatch.setattr(fp16, "GradScaler", lambda *_, **kwargs: torch.GradScaler("cpu", **kwargs))
