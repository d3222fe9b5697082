"""Guarded over unguarded fit time, beside fastai's callback and torch's anomaly mode."""

import torch
from fastai.callback.tracker import TerminateOnNaNCallback

from fastnan import NanGuard
from tests.benchmarks.paired import paired_ratios, summary
from tests.benchmarks.workloads import DEVICE, WORKLOADS, fit, learner_for

STEPS = dict(zip(WORKLOADS, (10, 10, 100), strict=True))


def fit_in_anomaly_mode(learn):
    with torch.autograd.set_detect_anomaly(True):
        fit(learn)


VARIANTS = {
    "NanGuard": (lambda learn: fit(learn, NanGuard()), 25),
    "TerminateOnNaNCallback": (lambda learn: fit(learn, TerminateOnNaNCallback()), 9),
    "anomaly mode": (fit_in_anomaly_mode, 3),
}


def report(name):
    learn = learner_for(name, STEPS[name])
    print(f"{name}, fits of {STEPS[name]} steps")
    for label, (variant, pairs) in VARIANTS.items():
        ratios, plain = paired_ratios(lambda: fit(learn), lambda variant=variant: variant(learn), pairs)
        print(
            f"  {label:24} {summary(ratios)}, {pairs} pairs, plain step {1000 * plain / STEPS[name]:.1f} ms"
        )


if __name__ == "__main__":
    print(f"Fit time over an unguarded fit's on {DEVICE}: median (quartiles)")
    for name in WORKLOADS:
        report(name)
