"""What a fastai user can do next, beyond the diagnosis's own hint."""

from dataclasses import replace

import torch
from fastai.learner import Learner

from fastnan.diagnosis.record import Diagnosis
from fastnan.tensors.finite import stored_values
from fastnan.tensors.nested import batch_size, nonfinite_rows

_DIVERGED_WEIGHT = 1e3
FOR_DIVERGENCE = 'NanGuard(action="rollback") would go back and lower the learning rate'


def for_table(diagnosis: Diagnosis, columns: tuple[str, ...], n_rows: int) -> Diagnosis:
    """Name the columns, and the remedy that fastai has for them."""
    if not columns or diagnosis.phase == "target":
        return replace(diagnosis, columns=columns)
    hint = "add FillMissing to procs, or drop these rows; it fills NaN but not inf"
    if len(diagnosis.rows) == n_rows:
        hint = "every row is bad: drop the column if it is empty, or constant and divided by its std of 0"
    return replace(diagnosis, columns=columns, hint=hint)


def for_broken_weights(learn: Learner) -> str | None:
    """Name the usual reason why a step ruins weights."""
    if any(weight.dtype is torch.float16 for weight in learn.model.parameters()):
        return "float16 weights round an optimizer's eps to 0: keep them in float32 and use to_fp16()"
    return None


def for_dirty_data(diagnosis: Diagnosis | None, n_rows: int) -> str:
    """Point to the tools for bad rows. Dropping is no cure where every row is bad."""
    can_drop = diagnosis is None or len(diagnosis.rows) < n_rows
    dropping = ", and DropNanRows() leaves them out" if can_drop else ""
    return f"find_nan_items(dls.train) lists the bad items{dropping}"


def has_diverged(learn: Learner) -> bool:
    """Have the weights grown past any sane size?"""
    weights = (stored_values(weight).nan_to_num(0, 0, 0) for weight in learn.model.parameters())
    return any(weight.numel() and weight.abs().max() > _DIVERGED_WEIGHT for weight in weights)


def for_validation(learn: Learner, loss: float) -> str:
    """Name a validation batch whose loss is non-finite, and the likely reason."""
    message = (
        f"the validation loss is {loss} at batch {learn.iter} of epoch {learn.epoch}; "
        "nothing is dropped, so trackers see it"
    )
    batch = (learn.xb, learn.yb)
    if nonfinite_rows(batch, batch_size(batch)):
        return f"{message}. The batch holds non-finite data: see find_nan_items(dls.valid)"
    return f"{message}. The weights look diverged" if has_diverged(learn) else message
