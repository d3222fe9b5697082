"""Batches as people build them: reach their tensors, and tell their rows apart."""

from fastnan.tensors.nested.layout import Layout, batch_size, nonfinite_rows, select_rows
from fastnan.tensors.nested.row_holders import Rows, marked
from fastnan.tensors.nested.walk import (
    Path,
    copy_to_cpu,
    holds_nonfinite,
    map_tensors,
    spell,
    tensors_in,
    tensors_with_paths,
)

__all__ = [
    "Layout",
    "Path",
    "Rows",
    "batch_size",
    "copy_to_cpu",
    "holds_nonfinite",
    "map_tensors",
    "marked",
    "nonfinite_rows",
    "select_rows",
    "spell",
    "tensors_in",
    "tensors_with_paths",
]
