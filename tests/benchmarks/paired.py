"""Time variants against a baseline, paired and interleaved, so that drift cancels out."""

import gc
import time
from statistics import median, quantiles


def seconds(run):
    gc.collect()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def paired_ratios(baseline, variant, pairs):
    """Return each pair's variant over baseline, and the baseline's median time. The order alternates."""
    baseline(), variant()  # warm up
    times = [
        (seconds(baseline), seconds(variant)) if pair % 2 else (seconds(variant), seconds(baseline))[::-1]
        for pair in range(pairs)
    ]
    return [other / base for base, other in times], median(base for base, _ in times)


def summary(ratios):
    """The median, and the quartiles around it."""
    low, middle, high = quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"
