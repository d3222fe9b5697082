"""Guarded over unguarded fit time, beside fastai's callback and torch's anomaly mode.

Whole fits, one after the other, vary by more than the guard costs. So two real fits of one model take turns
batch by batch, and each step is compared with its neighbour.
"""

import time
from statistics import median

import torch
from fastai.callback.tracker import TerminateOnNaNCallback
from greenlet import getcurrent, greenlet

from fastnan import NanGuard
from tests.benchmarks.paired import summary
from tests.benchmarks.workloads import DEVICE, WORKLOADS, fit, learner_for
from tests.runtime.learners import Batches

STEPS = dict(zip(WORKLOADS, (100, 150, 3000), strict=True))
# The callbacks, whether anomaly mode is on, and the share of the steps that is enough to measure it.
VARIANTS = {
    "NanGuard": ([NanGuard], False, 1),
    "TerminateOnNaNCallback": ([TerminateOnNaNCallback], False, 0.4),
    "anomaly mode": ([], True, 0.1),
}


class TakingTurns(Batches):
    device = DEVICE

    def __iter__(self):
        for batch in self.batches:
            yield batch
            getcurrent().parent.switch()


def timed_turn(turn, anomaly):
    with torch.autograd.set_detect_anomaly(anomaly):
        start = time.perf_counter()
        turn.switch()
        return time.perf_counter() - start


def compare(name, steps, callbacks, anomaly):
    """Return each step's ratio, with the fit's set-up and clean-up shared out, and a plain step's time."""
    plain, other = learner_for(name, 3), learner_for(name, 3)
    fit(plain)
    other.model, other.opt = plain.model, plain.opt  # so that memory layout favours neither
    for learn in (plain, other):
        learn.dls.loaders[0] = TakingTurns(learn.dls.train.batches[:1] * steps)
    turns = [(greenlet(lambda: fit(plain)), False), (greenlet(lambda: fit(other, *callbacks)), anomaly)]
    pairs = []
    for number in range(steps + 1):
        order = 1 if number % 2 else -1
        pairs.append([timed_turn(*turn) for turn in turns[::order]][::order])
    first, *middle, last = pairs
    step = median(base for base, _ in middle)
    once_a_fit = max(first[1] - first[0] + last[1] - last[0], 0) / (steps * step)
    return [variant / base + once_a_fit for base, variant in middle], step


if __name__ == "__main__":
    print(f"Fit time over an unguarded fit's on {DEVICE}: median (quartiles)")
    for name, most_steps in STEPS.items():
        print(name)
        for label, (callbacks, anomaly, share) in VARIANTS.items():
            steps = round(most_steps * share)
            ratios, step = compare(name, steps, callbacks, anomaly)
            print(f"  {label:24} {summary(ratios)}, {steps} steps of {1000 * step:.1f} ms", flush=True)
