"""What a fastai user can do next, beyond the diagnosis's own hint."""

from dataclasses import replace

import torch
from fastai.learner import Learner

from fastnan.diagnosis.record import Diagnosis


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


def for_ended_fit(
    diagnosis: Diagnosis | None, dirty_data: bool, n_rows: int, can_roll_back: bool
) -> str | None:
    """Point to the tool that would have kept the fit going."""
    only_some_rows = diagnosis is not None and 0 < len(diagnosis.rows) < n_rows
    if dirty_data:
        dropping = ", and DropNanRows() leaves them out" if diagnosis is None or only_some_rows else ""
        return f"find_nan_items(dls.train) lists the bad items{dropping}"
    if not (can_roll_back or only_some_rows):
        return 'if training diverged, NanGuard(action="rollback") goes back and lowers the learning rate'
    return None
