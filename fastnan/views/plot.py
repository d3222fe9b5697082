"""Loss and gradient norm over a guard's fits."""

import math

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastnan.history import Curve

_MARKS = (
    ("skipped", {"skip"}, "tab:orange", "-", 0.08),
    ("rolled back", {"rollback"}, "tab:purple", "--", 1.0),
    ("fit ended", {"stop", "raise"}, "tab:red", "-", 1.0),
)
_RANGE_FOR_LOG_SCALE = 100


def plot_curve(curve: Curve, figsize: tuple[float, float]) -> Figure:
    """Draw two panels that share the batch axis."""
    figure, panels = plt.subplots(2, sharex=True, figsize=figsize, layout="constrained")
    batches = [point.first_batch for point in curve.points]
    _draw(panels[0], "loss", batches, [point.loss for point in curve.points])
    _draw(panels[1], "gradient norm", batches, [point.grad_norm for point in curve.points])
    for label, actions, colour, style, height in _MARKS:
        if marked := [point.first_batch for point in curve.points if point.actions & actions]:
            for panel in panels:
                across = panel.get_xaxis_transform()
                panel.vlines(
                    marked, 0, height, colors=colour, linestyles=style, label=label, transform=across
                )
    handles, labels = panels[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside upper right", ncols=len(handles), frameon=False)
    peaks = f" (the peak of every {curve.batches_per_point})" if curve.batches_per_point > 1 else ""
    panels[1].set_xlabel(f"batch{peaks}")
    panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _draw(panel: Axes, name: str, batches: list[int], values: list[float]) -> None:
    drawn = [(batch, value) for batch, value in zip(batches, values, strict=True) if math.isfinite(value)]
    heights = [value for _, value in drawn]
    panel.plot([batch for batch, _ in drawn], heights, linewidth=1)
    if heights and min(heights) >= 0 and max(heights) > _RANGE_FOR_LOG_SCALE * min(heights):
        panel.set_yscale("log", nonpositive="mask")
    panel.set_ylabel(name)
    panel.spines[["top", "right"]].set_visible(False)
