"""What `%load_ext fastnan_lint` adds to a 30-line cell in a real kernel, after one cell and after 200."""

import tempfile
import time
from statistics import median

from tests.lint.kernel import kernel

# The linter reads the import; running it would only add noise to the round trips.
IMPORTS = """\
import sys, unittest.mock
sys.modules["torch"] = unittest.mock.MagicMock()
import torch
from torch import nn
"""
CELL = """\
WIDTH_{n} = 64


def normalise_{n}(x, eps=1e-6):
    centred = x - x.mean(dim=-1, keepdim=True)
    return centred / (centred.pow(2).mean(dim=-1, keepdim=True) + eps).sqrt()


class Head{n}:
    def __init__(self, classes):
        self.hidden = nn.Linear(WIDTH_{n}, WIDTH_{n})
        self.out = nn.Linear(WIDTH_{n}, classes)

    def forward(self, x, mask):
        x = normalise_{previous}(self.hidden(x).relu())
        pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return self.out(pooled)


def loss_{n}(logits, target, smoothing=0.1):
    p = logits.softmax(dim=-1)
    picked = torch.log(p).gather(1, target[:, None])
    if smoothing > 0:
        uniform = logits.log_softmax(dim=-1).mean()
        return -(1 - smoothing) * picked.mean() - smoothing * uniform
    return -logits.log_softmax(dim=-1).gather(1, target[:, None]).mean()


head = Head{n}(10)
history = {{"epoch": {n}, "losses": []}}
"""
TIMED = 20


def seconds_by_cell(run, numbers, expected_findings):
    times = []
    for number in numbers:
        start = time.perf_counter()
        ran = run(CELL.format(n=number, previous=max(number - 1, 0)))
        times.append(time.perf_counter() - start)
        assert ran.status == "ok" and ran.err.count("fastnan-lint:cell") == expected_findings, ran
    return times


def added_milliseconds(folder):
    """Return what each timed cell adds in a young session and in an old one. The three kernels take turns."""
    with kernel(folder) as plain, kernel(folder) as young, kernel(folder) as old:
        for run in (plain, young, old):
            run(IMPORTS)
        old("%load_ext fastnan_lint")
        seconds_by_cell(old, range(200), 1)
        added = []
        for number in range(200, 200 + TIMED):
            young("%unload_ext fastnan_lint\nget_ipython().reset(new_session=True)")
            young(f"%load_ext fastnan_lint\n{IMPORTS}")
            seconds_by_cell(young, [number - 1], 1)
            base, few, many = (
                seconds_by_cell(run, [number], run is not plain)[0] for run in (plain, young, old)
            )
            added.append(((few - base) * 1000, (many - base) * 1000))
    return zip(*added, strict=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        early, late = added_milliseconds(scratch)
    for label, added in (("after 1 cell", early), ("after 200 cells", late)):
        print(
            f"A 30-line cell with one finding, {label}: {median(added):.1f} ms more (worst {max(added):.1f})"
        )
    print(f"After 200 over after 1: {median(late) / median(early):.2f}; targets about 1, and under 50 ms")
