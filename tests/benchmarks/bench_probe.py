"""How many of the failing cases probe finds from the good batch, beside the linter, and what it costs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torchvision.models import resnet18

from fastnan import probe
from tests.benchmarks.bench_diagnosis import peak_bytes
from tests.benchmarks.workloads import SmallTransformer
from tests.runtime import cases

ROWS, IMAGE_SIZE = 16, 64


def linted_lines(*flags):
    command = [
        sys.executable,
        "-m",
        "fastnan_lint",
        "--output-format",
        "json",
        *flags,
        cases.ROOT / "failing",
    ]
    findings = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    return {(Path(finding["path"]).stem, finding["line"]) for finding in findings}


def probed(case):
    model, loss_func, good, *_ = case.build()
    return probe(model, lambda model, batch: loss_func(model(*batch[:-1]), batch[-1]), good)


def print_recall():
    linted, strictly = linted_lines(), linted_lines("--strict")
    print(f"{'failing case':<34}{'linter':<8}{'strict':<8}{'probe':<7}{'trials':<8}when")
    rows = []
    for name in cases.FAILING:
        case = cases.load(name)
        if (culprit := cases.culprit_line(case)) is None:
            continue
        report = probed(case)
        edge = next((finding.edge for finding in report if finding.diagnosis.line == culprit), "")
        rows.append(((name, culprit) in linted, (name, culprit) in strictly, bool(edge)))
        default, strict, found = ("found" if hit else "-" for hit in rows[-1])
        print(f"{name:<34}{default:<8}{strict:<8}{found:<7}{report.trials:<8}{edge}")
    default, strict, found = map(sum, zip(*rows, strict=True))
    print(f"\nof {len(rows)} culprits: probe {found}, linter {default}, linter with --strict {strict}")


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def log_of_softmax(model, batch):
    return F.nll_loss(model(batch[0]).softmax(1).log(), batch[1])


def standardised_by_hand(model, batch):
    images = batch[0] / batch[0].std((1, 2, 3), keepdim=True)
    return F.cross_entropy(model(images), batch[1])


def cpu_seconds(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def measure(label, model, step, batch):
    def plain():
        step(model, batch).backward()
        model.zero_grad()

    def whole():
        return probe(model, step, batch)

    probe(model, step, batch, trials=2)  # loads what torch loads on first use
    times = [cpu_seconds(plain)[0] for _ in range(5)]
    seconds, report = cpu_seconds(whole)
    step_time = sorted(times + [cpu_seconds(plain)[0] for _ in range(5)])[5]
    memory = peak_bytes(whole) / peak_bytes(plain)
    counts = f"{step_time * 1e3:>8.0f}{report.trials:>8}{len(report):>10}"
    print(f"{label:<42}{counts}{seconds / step_time:>7.0f}{memory:>13.2f}")


def print_cost():
    print(f"\nCPU time in plain steps (at most 100) and memory (at most 2); {ROWS} images of {IMAGE_SIZE} px")
    print(f"{'model and loss':<42}{'step ms':>8}{'trials':>8}{'findings':>10}{'steps':>7}{'peak memory':>13}")
    labels = torch.randint(10, (ROWS,))
    images = torch.randn(ROWS, 3, IMAGE_SIZE, IMAGE_SIZE)
    for step in (cross_entropy, log_of_softmax, standardised_by_hand):
        measure(
            f"ResNet-18, {step.__name__.replace('_', ' ')}", resnet18(num_classes=10), step, (images, labels)
        )
    measure(
        "transformer, cross entropy",
        SmallTransformer(),
        cross_entropy,
        (torch.randint(1000, (ROWS, 64)), labels),
    )


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop otherwise
    torch.manual_seed(0)
    print_recall()
    print_cost()
