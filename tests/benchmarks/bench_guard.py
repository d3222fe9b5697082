"""Guarded over unguarded fit time in each loop, beside fastai's callback and torch's anomaly mode.

Whole fits, one after the other, vary by more than the guard costs. So two real fits of one model take turns
batch by batch, and each step is compared with its neighbour.
"""

import logging
import sys
import tempfile
import time
import warnings
from statistics import median

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import transformers
from fastai.callback.tracker import TerminateOnNaNCallback
from greenlet import getcurrent, greenlet
from torch import nn

from fastnan import Guard, LightningGuard, NanGuard, guard_trainer
from tests.benchmarks.paired import summary
from tests.benchmarks.workloads import DEVICE, WORKLOADS, fit, learner_for

STEPS = dict(zip(WORKLOADS, (100, 200, 3000), strict=True))


class TakingTurns:
    device, n_inp = DEVICE, 1

    def __init__(self, batch, steps):
        self.batch, self.steps = batch, steps

    def __len__(self):
        return self.steps

    def __iter__(self):
        for _ in range(self.steps):
            yield self.batch
            getcurrent().parent.switch()


class Shared:
    """Both fits train one model with one optimizer state, so that memory layout favours neither."""

    def __init__(self, name, steps):
        self.name, self.learn, self.steps = name, learner_for(name, 3), steps
        fit(self.learn)
        self.model, self.batch = self.learn.model, self.learn.dls.train.batches[0]
        self.state = torch.optim.Adam(self.model.parameters()).state

    def optimizer(self):
        optimizer = torch.optim.Adam(self.model.parameters(), 1e-5)
        optimizer.state = self.state
        return optimizer


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def in_fastai(shared, guarded, callback=NanGuard):
    learn = learner_for(shared.name, 1)
    learn.model, learn.opt = shared.model, shared.learn.opt
    learn.dls.loaders[0] = TakingTurns(shared.batch, shared.steps)
    return lambda: fit(learn, *[callback] * guarded)


def in_a_plain_loop(shared, guarded):
    model, optimizer = shared.model.train(), shared.optimizer()
    guard = Guard(model, optimizer) if guarded else None

    def train():
        for batch in TakingTurns(shared.batch, shared.steps):
            guard.backward(step, batch) if guarded else step(model, batch).backward()
            optimizer.step(), optimizer.zero_grad()

    return train


def in_lightning(shared, guarded):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := step(self.net, batch))
            return loss

        def configure_optimizers(self):
            return shared.optimizer()

    module = Module()
    module.net = shared.model.train()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(max_epochs=1, devices=1, callbacks=[LightningGuard()] * guarded, **quiet)
    return lambda: trainer.fit(module, TakingTurns(shared.batch, shared.steps))


def in_the_trainer(shared, guarded):
    class Module(nn.Module):
        def forward(self, x, labels):
            return {"loss": step(self.net, (x, labels))}

    module = Module()
    module.net = shared.model
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tempfile.gettempdir(), num_train_epochs=1, **quiet)
    trainer = transformers.Trainer(module, arguments, optimizers=(shared.optimizer(), None))
    trainer.remove_callback(transformers.PrinterCallback)
    batch = dict(zip(("x", "labels"), shared.batch, strict=True))
    trainer.get_train_dataloader = lambda: TakingTurns(batch, shared.steps)
    trainer.num_examples = len
    if guarded:
        guard_trainer(trainer)
    return trainer.train


# How to make a fit, whether anomaly mode is on, and the share of the steps that is enough to measure it.
VARIANTS = {
    "NanGuard": (in_fastai, False, 1),
    "Guard": (in_a_plain_loop, False, 1),
    "LightningGuard": (in_lightning, False, 1),
    "guard_trainer": (in_the_trainer, False, 1),
    "TerminateOnNaNCallback": (lambda *made: in_fastai(*made, TerminateOnNaNCallback), False, 0.4),
    "anomaly mode": (lambda shared, guarded: in_fastai(shared, False), True, 0.1),
}


def timed_turn(turn, anomaly):
    with torch.autograd.set_detect_anomaly(anomaly):
        start = time.perf_counter()
        turn.switch()
        return time.perf_counter() - start


def compare(name, steps, make_fit, anomaly):
    """Return each step's ratio, the guard's set-up and clean-up in plain steps, and a plain step's time."""
    shared = Shared(name, steps)
    turns = [(greenlet(make_fit(shared, False)), False), (greenlet(make_fit(shared, True)), anomaly)]
    pairs = []
    while not all(turn.dead for turn, _ in turns):
        order = 1 if len(pairs) % 2 else -1
        pairs.append([timed_turn(*turn) for turn in turns[::order]][::order])
    first, *middle, last = pairs
    step = median(base for base, _ in middle)
    once_a_fit = max(first[1] - first[0] + last[1] - last[0], 0) / step
    return [variant / base for base, variant in middle], once_a_fit, step


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print(f"A step's time over an unguarded step's on {DEVICE}: median (quartiles)")
    for name, most_steps in STEPS.items():
        for label, (make_fit, anomaly, share) in VARIANTS.items():
            if all(word in f"{name} {label}" for word in sys.argv[1:]):
                steps = round(most_steps * share)
                ratios, once, step_time = compare(name, steps, make_fit, anomaly)
                times = f"{steps} steps of {1000 * step_time:.1f} ms, and {once:.1f} steps once a fit"
                print(f"{name:33} {label:23} {summary(ratios)}, {times}", flush=True)
