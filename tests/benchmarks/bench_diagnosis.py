"""How often the diagnosis names the right line, beside anomaly mode, and what one diagnosis costs."""

import os
import re
import time
import warnings

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torchvision.models import resnet18

from fastnan.diagnosis import diagnose, investigate
from tests.runtime import cases

ROWS, IMAGE_SIZE = 16, 64
ONE_ROW, MANY_ROWS = (5,), tuple(range(1, ROWS))
DEPTHS = (10, 30, 100)


def anomaly_line(step, model, batch, file):
    """Return the innermost line of `file` in anomaly mode's report, or None if it reports nothing."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                step(model, batch).backward()
        except RuntimeError:
            reports = [str(warning.message) for warning in caught if "Traceback" in str(warning.message)]
            lines = re.findall(rf'File "{re.escape(file)}", line (\d+)', reports[0]) if reports else []
            return int(lines[-1]) if lines else None
    return None


def build(case):
    model, loss_func, *batches = case.build()
    return model, lambda model, batch: loss_func(model(*batch[:-1]), batch[-1]), batches[-1]


def print_accuracy():
    print(f"{'failing case':<34}{'phase':<10}{'line':<6}{'rows':<6}anomaly mode's line")
    lines = rows = anomaly = with_line = tried = 0
    for name in cases.FAILING:
        case = cases.load(name)
        culprit, found = cases.culprit_line(case), diagnose(*build(case))
        right_line = found is not None and (found.phase, found.line) == (case.PHASE, culprit)
        right_rows = found is not None and list(found.rows) == (case.BAD_ROWS or [])
        model, step, batch = build(case)
        theirs = anomaly_line(step, model, batch, case.__file__)
        verdict = "silent" if theirs is None else "right" if theirs == culprit else "wrong"
        marks = ["right" if right else "WRONG" for right in (right_line, right_rows)]
        print(f"{name:<34}{case.PHASE:<10}{marks[0]:<6}{marks[1]:<6}{verdict if culprit else '(bad data)'}")
        lines, rows = lines + right_line, rows + right_rows
        tried += found is not None and found.fix_tried
        anomaly, with_line = anomaly + (verdict == "right"), with_line + (culprit is not None)
    total = len(cases.FAILING)
    quiet = sum(diagnose(*build(cases.load(name))) is None for name in cases.HEALTHY)
    print(f"\nfastnan: phase and line {lines}/{total}, exact rows {rows}/{total}")
    print(f"fastnan: a tried fix for {tried}/{with_line} of the cases that have a line")
    print(f"anomaly mode: line {anomaly}/{with_line} of the cases that have one")
    print(f"healthy cases left alone: {quiet}/{len(cases.HEALTHY)}")


class Fault(nn.Module):
    """Fails in the rows where `gate` is 0: in the forward pass for log, in the backward pass for sqrt."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, None

    def forward(self, x):
        gated = (x.abs() + 1) * self.gate.view(-1, *[1] * (x.ndim - 1))
        return gated.log() if self.function is torch.log else gated.sqrt()


def gated_step(fault):
    def step(model, batch):
        x, fault.gate, y = batch
        return nn.functional.cross_entropy(model(x), y)

    return step


def batches(rows, *shape, bad_input=False):
    good = torch.randn(ROWS, *shape), torch.ones(ROWS), torch.randint(10, (ROWS,))
    x, gate, y = (tensor.clone() for tensor in good)
    if bad_input:
        x.view(ROWS, -1)[list(rows), 0] = torch.nan
    else:
        gate[list(rows)] = 0
    return good, (x, gate, y), rows


def best_seconds(functions, repeats):
    """Take the functions' CPU time in turn, so that a busy machine slows them alike."""
    best = [float("inf")] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            start = time.process_time()
            function()
            best[index] = min(best[index], time.process_time() - start)
    return best


def peak_bytes(function):
    """The most tensor memory that the function holds at once, on top of what was there before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def contestants(model, step, good, bad, rows):
    """A plain step, a diagnosis with its fix but without rows, and a whole one."""

    def plain():
        step(model, good).backward()
        model.zero_grad()

    def line():
        found = investigate(model, step, bad, thorough=True, with_rows=False)
        if found.line and not found.fix_tried:
            raise SystemExit(f"no fix was tried:\n{found}")

    def whole():
        found = investigate(model, step, bad, thorough=True)
        if found.rows != rows:
            raise SystemExit(f"wrong diagnosis:\n{found}")

    return plain, line, whole


def print_resnet_cost():
    print(f"\nResNet-18, {ROWS} images of {IMAGE_SIZE} px, in plain steps (at most 10, 30 and 2)")
    print(f"{'fault':<30}{'step ms':>8}{'no rows':>9}{'with rows':>11}{'peak memory':>13}")
    for label, function, stage, rows in (
        ("NaN input", torch.log, None, ONE_ROW),
        ("forward, after layer1", torch.log, "layer1", ONE_ROW),
        ("backward, after layer4", torch.sqrt, "layer4", ONE_ROW),
        (f"the same in {len(MANY_ROWS)} rows", torch.sqrt, "layer4", MANY_ROWS),
    ):
        model, fault = resnet18(num_classes=10), Fault(function)
        getattr(model, stage or "layer4").append(fault)
        data = batches(rows, 3, IMAGE_SIZE, IMAGE_SIZE, bad_input=stage is None)
        plain, line, whole = contestants(model, gated_step(fault), *data)
        step_time, line_time, whole_time = best_seconds([plain, line, whole], repeats=4)
        ratios = f"{line_time / step_time:>9.1f}{whole_time / step_time:>11.1f}"
        print(f"{label:<30}{step_time * 1e3:>8.0f}{ratios}{peak_bytes(whole) / peak_bytes(plain):>13.2f}")


def print_growth():
    print(
        f"\nMLP with a fault in the backward pass of its last layer\n{'layers':<8}{'ms':>8}{'ms a layer':>12}"
    )
    for depth in DEPTHS:
        fault = Fault(torch.sqrt)
        layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(depth)]
        *_, whole = contestants(nn.Sequential(*layers, fault), gated_step(fault), *batches(ONE_ROW, 64))
        (seconds,) = best_seconds([whole], repeats=3)
        print(f"{depth:<8}{seconds * 1e3:>8.0f}{seconds * 1e3 / depth:>12.2f}")


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop otherwise
    torch.manual_seed(0)
    print_accuracy()
    print_resnet_cost()
    print_growth()
