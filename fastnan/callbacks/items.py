"""Which dataset items and columns a batch holds. No answer is better than a wrong one."""

from bisect import bisect_right
from collections.abc import Sequence, Sized
from typing import Any

import torch
from fastai.data.load import DataLoader
from fasttransform import Transform
from torch import Tensor

from fastnan.callbacks.fastai_internals import epoch_order


class _ItemTracker:
    """Stands in for a DataLoader's `do_item` during one pass, to see `SkipItemException` shift the rows."""

    def __init__(self, source: DataLoader) -> None:
        self.replaced = vars(source).get("do_item")
        self.do_item = source.do_item
        self.order: Sequence[int] | None = None
        self.kept_rows: tuple[int, Sequence[int]] | None = None
        self.n_loaded = 0
        self.skips: list[int] = []  # how many items had loaded at each skip
        # Workers count in their own copies, so all they can tell us is that something was skipped.
        self.any_skip = torch.zeros((), dtype=torch.bool)
        if source.fake_l.num_workers:
            self.any_skip.share_memory_()

    def __call__(self, index: int | None) -> Any:
        item = self.do_item(index)
        if item is None:
            self.skips.append(self.n_loaded)
            self.any_skip.fill_(True)
        else:
            self.n_loaded += 1
        return item


def _source(dl: Any) -> Any:
    """The loader that makes the items: a `DistributedDL` only deals out another's."""
    return vars(dl).get("dl", dl) if isinstance(dl, DataLoader) else None


def _tracker(dl: Any) -> _ItemTracker | None:
    source = _source(dl)
    tracker = vars(source).get("do_item") if source is not None else None
    return tracker if isinstance(tracker, _ItemTracker) else None


def can_track(dl: Any) -> bool:
    """Is each row of this loader's batches one item, in the order it was drawn?"""
    source = _source(dl)
    if not isinstance(source, DataLoader) or not source.indexed or source.bs is None:
        return False
    # A language model's loader cuts rows from a stream, and a custom one may do anything.
    makers = [source.sample, source.create_batches, source.create_item]
    if not all(_module_of(maker) in ("fastai.data.load", "fastai.tabular.core") for maker in makers):
        return False
    # fastai's own collation only pads; the user's may sort the rows.
    collators = [
        source.do_batch,
        source.create_batch,
        *getattr(source.before_batch, "fs", [source.before_batch]),
    ]
    return source.bs == 1 or all(_module_of(collator).startswith("fastai.") for collator in collators)


def _module_of(function: Any) -> str:
    """Where a function comes from, under any `Transform` or `partial`."""
    if type(function) is Transform:
        function = next((method.implementation for method in function.encodes.methods), function)
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def track(dl: Any) -> None:
    """Call before a pass over `dl`."""
    untrack(dl)
    if can_track(dl):
        source = _source(dl)
        source.do_item = _ItemTracker(source)


def untrack(dl: Any) -> None:
    """Call after the pass."""
    if tracker := _tracker(dl):
        source = _source(dl)
        del source.do_item
        if tracker.replaced is not None:
            source.do_item = tracker.replaced


def note_order(dl: Any) -> None:
    """Call on the first batch, since a later `one_batch()` shuffles the loader's own record."""
    if tracker := _tracker(dl):
        tracker.order = epoch_order(dl)


def note_kept_rows(dl: Any, batch: int, rows: Sequence[int]) -> None:
    """Record that only these rows of a batch went on."""
    if tracker := _tracker(dl):
        tracker.kept_rows = (batch, rows)


def workers_hid_a_skip(dl: Any) -> bool:
    """Was an item skipped where we could not see which?"""
    tracker = _tracker(dl)
    return tracker is not None and bool(tracker.any_skip) and not tracker.skips


def batch_items(dl: Any, batch: int, n_rows: int) -> list[int] | None:
    """The dataset index of each row of this batch, where that can be known."""
    tracker = _tracker(dl)
    if tracker is None or not isinstance(tracker.order, Sized) or workers_hid_a_skip(dl):
        return None
    loaded = range(batch * dl.bs, (batch + 1) * dl.bs)
    positions = (position + bisect_right(tracker.skips, position) for position in loaded)
    items = [int(tracker.order[position]) for position in positions if position < len(tracker.order)]
    if tracker.kept_rows is not None and tracker.kept_rows[0] == batch:
        items = [items[row] for row in tracker.kept_rows[1] if row < len(items)]
    return items if len(items) == n_rows else None


def column_names(dl: Any, part: int, tensor: Tensor) -> list[str] | None:
    """The table columns behind one part of a tabular batch: categories, continuous values or targets."""
    dataset: Any = getattr(dl, "dataset", None)
    if not hasattr(dataset, "with_cont"):
        return None
    parts = [dataset.cat_names, *([dataset.cont_names] if dataset.with_cont else []), dataset.y_names]
    names = parts[part] if part < len(parts) else ()
    width = tensor.shape[1] if tensor.ndim == 2 else 1
    return [str(name) for name in names] if tensor.ndim <= 2 and len(names) == width else None
