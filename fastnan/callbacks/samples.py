"""Say which of a Learner's samples a diagnosis is about: their dataset items, and a table's columns."""

from dataclasses import replace
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.learner import Learner
from torch import Tensor

from fastnan.callbacks import items
from fastnan.callbacks.neighbours import find
from fastnan.diagnosis.record import Diagnosis
from fastnan.guard.kept_batch import KeptBatch
from fastnan.tensors.nested import batch_size, map_tensors, nonfinite_rows
from fastnan.tensors.torch_internals import as_plain_tensors
from fastnan.tensors.values import remade

_IN_DATA = ("input", "target")


class LearnerSamples:
    """Follows the batches of one fit."""

    def __init__(self, learn: Learner) -> None:
        self._learn = learn
        self._can_mix = bool(find(learn, MixHandler))
        self._is_mixed = False
        self.loaded: tuple[Any, ...] = ()  # the running batch, before any callback

    def before_callbacks(self, batch: tuple[Any, ...], is_training: bool) -> None:
        """Keep the batch as it was loaded. MixUp is about to spread one bad row over two, in place."""
        self._is_mixed = self._can_mix and is_training
        self.loaded = map_tensors(remade, batch) if self._is_mixed else batch

    def at_fault(self, kept: KeptBatch, diagnosis: Diagnosis | None) -> tuple[Any, list[int]]:
        """The batch that shows the fault best, and its rows at fault."""
        if diagnosis is None or diagnosis.phase in _IN_DATA:
            # Once rows have been dropped, the loaded batch no longer lines up with this one.
            is_unmixed = self._is_mixed and batch_size(self.loaded) == kept.n_rows > 0
            batch = self.loaded if is_unmixed else kept.batch
            rows = nonfinite_rows(batch, kept.n_rows)
            if diagnosis is None:
                return batch, rows
            if is_unmixed and (blamed := [row for row in rows if row in diagnosis.rows]):
                return batch, blamed
        return kept.batch, list(diagnosis.rows)

    def describe(self, kept: KeptBatch, diagnosis: Diagnosis, batch_number: int) -> Diagnosis:
        """Add the dataset items and the columns."""
        batch, rows = self.at_fault(kept, diagnosis)
        # A blended row stands for two items, and which of them is at fault is not known.
        is_blended = self._is_mixed and batch is kept.batch
        indices = None if is_blended else items.batch_items(self._learn.dl, batch_number, kept.n_rows)
        known = tuple(indices[row] for row in rows) if indices else ()
        diagnosis = replace(diagnosis, rows=tuple(rows), items=known)
        if diagnosis.column_indices:
            return replace(diagnosis, columns=self._named_columns(kept, diagnosis))
        return _for_table(diagnosis, self._nonfinite_columns(kept, diagnosis), kept.n_rows)

    def _named_columns(self, kept: KeptBatch, diagnosis: Diagnosis) -> tuple[str, ...]:
        for part, tensor in enumerate(kept.batch):
            if diagnosis.tensor == f"batch[{part}]" and (
                names := items.column_names(self._learn.dl, part, tensor)
            ):
                return tuple(names[index] for index in diagnosis.column_indices)
        return ()

    def _nonfinite_columns(self, kept: KeptBatch, diagnosis: Diagnosis) -> tuple[str, ...]:
        parts = {"input": range(kept.n_inputs or 0), "target": range(kept.n_inputs or 0, len(kept.batch))}
        columns: list[str] = []
        with as_plain_tensors():
            for part in parts.get(diagnosis.phase, ()):
                tensor = kept.batch[part]
                if isinstance(tensor, Tensor) and (names := items.column_names(self._learn.dl, part, tensor)):
                    bad = ~tensor.isfinite().reshape(len(tensor), -1).all(0)
                    columns += [name for name, flag in zip(names, bad.tolist(), strict=True) if flag]
        return tuple(columns)


def _for_table(diagnosis: Diagnosis, columns: tuple[str, ...], n_rows: int) -> Diagnosis:
    """Name the columns, and the remedy that fastai has for them."""
    if not columns or diagnosis.phase == "target":
        return replace(diagnosis, columns=columns)
    hint = "add FillMissing to procs, or drop these rows; it fills NaN but not inf"
    if len(diagnosis.rows) == n_rows:
        hint = "every row is bad: drop the column if it is empty, or constant and divided by its std of 0"
    return replace(diagnosis, columns=columns, hint=hint)
