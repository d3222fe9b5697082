"""`find_nan_items`, which lists a DataLoader's non-finite items."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastprogress.fastprogress import progress_bar
from torch import Tensor
from torch.utils.data import default_collate

from fastnan.callbacks import items
from fastnan.tensors.nested import batch_size, nonfinite_rows, tensors_with_paths
from fastnan.tensors.randomness import random_state_kept

Place = tuple[int | None, str, str | None, int, int]
_COLUMNS = {
    "item": "Int64",
    "where": "object",
    "column": "object",
    "nan_count": "int64",
    "inf_count": "int64",
}


def find_nan_items(
    dl: Any,  # A fastai or torch DataLoader, such as `dls.train`
) -> pd.DataFrame:
    """Scan every item once, a batch at a time, and return a row for each place that holds a NaN or inf.

    The columns are `item` (its index in `dl.dataset`), `where` (which input or target), `column` (for
    tabular data), `nan_count` and `inf_count`.
    """
    if isinstance(dl, DataLoaders) or not isinstance(dl, DataLoader | torch.utils.data.DataLoader):
        raise TypeError(f"dl must be one DataLoader, such as dls.train, not {type(dl).__name__}")
    with random_state_kept():
        found = _scan_fastai(dl) if isinstance(dl, DataLoader) else _scan_torch(dl)
    frame = pd.DataFrame(found, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)
    return frame.sort_values("item", kind="stable", ignore_index=True)


def _scan_fastai(original: DataLoader) -> list[Place]:
    # A copy, so that no item is left out and the original's shuffling stays where it was.
    dl = original.new(shuffle=False, drop_last=False)
    found: list[Place] = []
    items.track(dl)
    for number, batch in enumerate(_with_progress(dl)):
        if items.workers_hid_a_skip(dl):
            return _scan_fastai(dl.new(num_workers=0))
        if number == 0:
            items.note_order(dl)
        found += _bad_places(dl, batch, items.batch_items(dl, number, batch_size(batch)))
    if (
        dl.bs not in (None, 1)
        and any(item is None for item, *_ in found)
        and items.can_track(single := dl.new(bs=1))
    ):
        return _scan_fastai(single)  # alone in its batch, an item cannot change places
    return found


def _scan_torch(original: torch.utils.data.DataLoader[Any]) -> list[Place]:
    collate = original.collate_fn if original.batch_size or original.batch_sampler else default_collate
    # A `collate_fn` of the user's may sort or drop rows, so it gets one item at a time.
    size = (original.batch_size or 1) if collate is default_collate else 1
    dl = torch.utils.data.DataLoader(original.dataset, size, collate_fn=collate)
    found: list[Place] = []
    for number, batch in enumerate(_with_progress(dl)):
        n_rows = batch_size(batch)
        indices = [number] * n_rows if size == 1 else list(range(number * size, number * size + n_rows))
        found += _bad_places(dl, batch, indices)
    return found


def _with_progress(dl: Any) -> Any:
    try:
        total = len(dl)
    except TypeError:
        return progress_bar(dl, total="noinfer", leave=False)
    return progress_bar(dl, total=total, leave=False) if total else ()


def _bad_places(dl: Any, batch: Any, indices: list[int] | None) -> Iterator[Place]:
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    n_inputs = getattr(dl, "n_inp", None) or max(len(parts) - 1, 1)
    for (part, *keys), tensor in tensors_with_paths(parts):
        role, number = ("input", part) if part < n_inputs else ("target", part - n_inputs)
        where = f"{role} {number}" + "".join(f"[{key!r}]" for key in keys)
        tensor = torch.atleast_1d(tensor.as_subclass(Tensor).to_dense())
        names = items.column_names(dl, part, tensor)
        for row in nonfinite_rows(tensor, len(tensor)):
            item = indices[row] if indices is not None and len(indices) == len(tensor) else None
            cells = zip(names, tensor[row].reshape(-1), strict=True) if names else [(None, tensor[row])]
            for column, values in cells:
                if not values.isfinite().all():
                    yield item, where, column, int(values.isnan().sum()), int(values.isinf().sum())
