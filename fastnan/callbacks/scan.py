"""`find_nan_items`, which lists a DataLoader's non-finite items."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastprogress.fastprogress import progress_bar
from torch import Tensor

from fastnan.callbacks import items
from fastnan.nested import batch_size, nonfinite_rows, tensors_with_paths
from fastnan.randomness import random_state_kept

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
    return found


def _scan_torch(original: torch.utils.data.DataLoader[Any]) -> list[Place]:
    size = original.batch_size or 1
    collate = original.collate_fn if original.batch_size or original.batch_sampler else None
    dl = torch.utils.data.DataLoader(original.dataset, size, collate_fn=collate)
    found: list[Place] = []
    for number, batch in enumerate(_with_progress(dl)):
        n_rows, first = batch_size(batch), number * size
        is_last = not _has_length(dl) or first + n_rows == len(original.dataset)  # type: ignore[arg-type]
        # A `collate_fn` may drop rows or put time first.
        indices = (
            list(range(first, first + n_rows)) if n_rows == size or (n_rows < size and is_last) else None
        )
        found += _bad_places(dl, batch, indices)
    return found


def _has_length(dl: Any) -> bool:
    try:
        return len(dl) > 0
    except TypeError:
        return False


def _with_progress(dl: Any) -> Any:
    return progress_bar(dl, total=len(dl) if _has_length(dl) else "noinfer", leave=False)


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
