"""Run by `test_distributed.py` on two ranks. Each scenario's outcome goes to a file, to be judged there."""

import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fastai.callback.training import GradientAccumulation
from fastai.distributed import DistributedDL
from fastai.optimizer import SGD

from fastnan import DropNanRows, NanGuard, NonFiniteError
from tests.runtime.learners import NAN, good_batch, kinked_loss, learner_on_rows, on

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier")
collectives, messages = [], []


def broadcast_on_cpu(self, values, rank):
    values = torch.tensor(values)
    dist.broadcast(values, rank)
    return values.tolist()


def counted(function):
    def call(*args, **kwargs):
        collectives.append(function.__name__)
        return function(*args, **kwargs)

    return call


def data(x_rows=(), y_rows=()):
    """Rank 0 gets rows 0 to 31 and rank 1 the rest, in four batches each."""
    x, y = good_batch(rows=64)
    x[list(x_rows), 0], y[list(y_rows)] = NAN, 0
    return x, y


def without_second_batch():
    keep = [row for row in range(64) if row % 32 // 8 != 1]
    return tuple(part[keep] for part in data())


def fit(rows, *callbacks, loss_func=kinked_loss, epochs=1, rate=1e-2):
    learn, error = learner_on_rows(*rows, loss_func=loss_func, shuffle=False, valid=good_batch(rows=16)), None
    learn.opt_func = SGD
    collectives.clear(), messages.clear()
    try:
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(epochs, rate, cbs=list(callbacks))
    except NonFiniteError as raised:
        error = str(raised)
    return {
        "weights": dict(learn.model.named_parameters()),
        "losses": learn.recorder.losses,
        "incidents": [incident for cb in callbacks if isinstance(cb, NanGuard) for incident in cb.incidents],
        "dropped": [item for cb in callbacks if isinstance(cb, DropNanRows) for item in cb.dropped_items],
        "collectives": len(collectives),
        "log": "\n".join(messages),
        "error": error,
    }


def loss_with_collective(pred, y):
    rows = torch.tensor(len(y))
    dist.all_reduce(rows)
    return F.mse_loss(pred, y, reduction="sum") / rows


def main():
    DistributedDL._broadcast = broadcast_on_cpu
    for name in COLLECTIVES:
        setattr(dist, name, counted(getattr(dist, name)))
    logging.getLogger("fastnan").addFilter(lambda record: messages.append(record.getMessage()))
    ruin = on(
        "after_batch", lambda learn: learn.train_iter == 2 and learn.model.module[4].bias.data.fill_(NAN)
    )
    outcomes = {
        "unguarded": fit(data()),
        "healthy": fit(data(), NanGuard()),
        "without second batch": fit(without_second_batch()),
        "shorter": fit(without_second_batch(), NanGuard()),
        "input": fit(data(x_rows=[42]), NanGuard(save_dir=FOLDER / "incidents")),
        "gradient": fit(data(y_rows=[42]), NanGuard()),
        "gradient, past the budget": fit(data(y_rows=[2, 42]), NanGuard(diagnose=1)),
        "raise": fit(data(x_rows=[42]), NanGuard("raise")),
        "collective in the loss": fit(data(x_rows=[42]), NanGuard(), loss_func=loss_with_collective),
        "rollback": fit(data(), NanGuard("rollback"), ruin),
        "too few rows": fit(data(x_rows=range(41, 48)), DropNanRows()),
        "uneven rows": fit(data(x_rows=range(33, 38)), DropNanRows(), GradientAccumulation(16)),
    }
    torch.save(outcomes, FOLDER / f"rank{RANK}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
