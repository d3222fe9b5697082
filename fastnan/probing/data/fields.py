"""The batch's tensors, each with a name, a domain and a copy on the CPU to make edges from."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastnan.diagnosis.layout import Layout
from fastnan.probing.data.domain import Domain
from fastnan.tensors.nested import Path, map_tensors, tensors_in
from fastnan.tensors.torch_internals import as_plain_tensors
from fastnan.tensors.values import dense, remade

# Fewer comparisons than this could all come out one way by chance.
_EVIDENCE_OF_ORDER = 8


class Field:
    """One tensor of the batch."""

    def __init__(self, tensor: Tensor, name: str, is_target: bool, layout: Layout) -> None:
        self.tensor, self.name, self.is_target, self._layout = tensor, name, is_target, layout
        with as_plain_tensors():
            self.stored = tensor.detach().as_subclass(Tensor).cpu()
        self.values = self.by_row(self.stored)
        self.has_rows = len(self.values) == layout.size
        self.domain = Domain(self.values)

    def by_row(self, tensor: Tensor) -> Tensor:
        """View a tensor of this one's shape with rows first."""
        rows = self._layout.by_row(tensor)
        return tensor if rows is None or len(rows) != self._layout.size else rows

    @property
    def is_image(self) -> bool:
        """Whether a sample has channels, a height and a width."""
        return self.values.ndim > 3 and sorted(self.values.shape[-3:])[1] > 4


class Fields:
    """The batch, as the tensors that edges may change."""

    def __init__(self, batch: Any, n_inputs: int | None) -> None:
        self.batch, self.layout = batch, Layout(batch, n_inputs)
        # A tensor that is both input and target is one field.
        paths = {id(tensor): path for path, tensor in reversed(self.layout.tensors.items())}
        tensors = {
            path: tensor
            for path, tensor in self.layout.tensors.items()
            if paths[id(tensor)] == path and _has_kernels(tensor)
        }
        sides = {path: self.layout.side(path) for path in tensors}
        self.all = [
            Field(tensor, _name(batch, path, sides), sides[path] == "target", self.layout)
            for path, tensor in tensors.items()
        ]
        self.size = self.layout.size or max((len(field.values) for field in self.all), default=1)
        self._ordered = [pair for pair in itertools.permutations(self.all, 2) if _is_below(*pair)]

    def keeps_order(self, changed: Mapping[Field, Tensor]) -> bool:
        """Tell whether each tensor that lay below another, as a start does below an end, still does."""
        return all(
            bool((changed.get(low, low.stored) <= changed.get(high, high.stored)).all())
            for low, high in self._ordered
            if low in changed or high in changed
        )

    def rebuilt(self, changed: Mapping[Field, Tensor]) -> Any:
        """Return the batch with new values in some tensors. The others are shared with it."""
        new = {id(field.tensor): _like(field.tensor, values) for field, values in changed.items()}
        return map_tensors(lambda tensor: new.get(id(tensor), tensor), self.batch)

    def within(self, copy: Any) -> dict[Field, Tensor]:
        """Find each field in a copy of the batch."""
        copies = dict(zip(map(id, tensors_in(self.batch)), tensors_in(copy), strict=True))
        return {field: copies[id(field.tensor)] for field in self.all}


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return remade(tensor, lambda old: values.to(old.device))


def _has_kernels(tensor: Tensor) -> bool:
    is_rare = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64, torch.complex32)
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return dense(tensor) is tensor and not (is_rare or is_float8)


def _name(batch: Any, path: Path, sides: Mapping[Path, str]) -> str:
    if path and isinstance(path[-1], str):
        return str(path[-1])
    if len(path) == 1 and hasattr(batch, "_fields"):
        return str(batch._fields[path[0]])
    if list(sides.values()).count(sides[path]) == 1:
        return sides[path]
    return "batch" + "".join(f"[{key!r}]" for key in path)


def _is_below(low: Field, high: Field) -> bool:
    if low.stored.shape != high.stored.shape or low.stored.numel() < _EVIDENCE_OF_ORDER:
        return False
    if {low.domain.kind, high.domain.kind} - {"real", "whole"}:
        return False
    # Where the ranges do not overlap, as an image's and a depth's, the order says nothing.
    overlap = low.domain.greatest > high.domain.least
    return overlap and bool((low.stored <= high.stored).all() and (low.stored < high.stored).any())
