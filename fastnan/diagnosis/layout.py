"""How a batch is laid out: which tensors are targets, and along which axis its rows run."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fastnan.tensors.nested import Path, map_tensors, tensors_with_paths
from fastnan.tensors.values import real, remade

_TARGET_NAME = re.compile(r"label|target|truth|(^|_)(yb?|ys|gt|tgt)($|_|\d)", re.IGNORECASE)
_INPUT_NAME = re.compile(r"input|image|feature|pixel|(^|_)(xb?|xs|src|obs)($|_|\d)", re.IGNORECASE)


class Layout:
    """A batch's structure."""

    def __init__(self, batch: Any, n_inputs: int | None) -> None:
        self._batch, self._n_inputs = batch, n_inputs
        self.tensors = {
            path: tensor
            for path, tensor in tensors_with_paths(batch)
            if tensor.layout is torch.strided and not tensor.is_nested and tensor.ndim and tensor.numel()
        }
        self._time_first = False
        self.size = self._count_rows()

    def side(
        self, path: Path, *, entered_model: bool = True, met_weights: bool = False
    ) -> Literal["input", "target"]:
        """Tell an input from a target: by `n_inputs`, then by name, then by position and by use."""
        if self._n_inputs is not None and path and isinstance(path[0], int):
            return "input" if path[0] < self._n_inputs else "target"
        fields = getattr(self._batch, "_fields", None)
        names = [key for key in ((fields[path[0]], *path[1:]) if fields else path) if isinstance(key, str)]
        if any(map(_TARGET_NAME.search, names)):
            return "target"
        if not path or path[0] == 0 or met_weights or any(map(_INPUT_NAME.search, names)):
            return "input"
        is_last = not isinstance(self._batch, Mapping) and isinstance(path[0], int)
        is_last = is_last and path[0] == len(self._batch) - 1
        return "input" if entered_model and not is_last else "target"

    def _count_rows(self) -> int:
        """Return the number of rows, or 0 where inputs and targets do not agree on any."""
        inputs = [tensor for path, tensor in self.tensors.items() if self.side(path) == "input"]
        lengths = [len(tensor) for path, tensor in self.tensors.items() if self.side(path) == "target"]
        if not inputs or not lengths:
            return len(next(iter(self.tensors.values()), ()))
        for tensor in inputs:
            if len(tensor) in lengths:
                return len(tensor)
        first = inputs[0]
        if first.ndim > 1 and first.shape[1] in lengths:
            self._time_first = True
            return first.shape[1]
        return len(first) if any(length % len(first) == 0 for length in lengths) else 0

    def by_row(self, tensor: Tensor) -> Tensor | None:
        """View one of the batch's tensors with rows first. None if all rows share it."""
        if not self.size or not tensor.ndim or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if len(tensor) == self.size:
            return tensor
        if self._time_first and tensor.ndim > 1 and tensor.shape[1] == self.size:
            return tensor.transpose(0, 1)
        is_flattened = tensor.ndim == 1 and len(tensor) and len(tensor) % self.size == 0
        return tensor.unflatten(0, (self.size, -1)) if is_flattened else None

    def overwritten(self, rows: Sequence[int], donors: Sequence[int]) -> Any:
        """Copy the batch, with `rows` replaced by the donors in turn."""
        sources = dict(zip(rows, itertools.cycle(donors)))
        return self._rearranged([sources.get(row, row) for row in range(self.size)])

    def without(self, rows: Sequence[int]) -> Any:
        """Copy the batch, with `rows` left out."""
        return self._rearranged(sorted(set(range(self.size)) - set(rows)))

    def _rearranged(self, rows: list[int]) -> Any:
        def pick(tensor: Tensor) -> Tensor:
            index = torch.tensor(rows, device=tensor.device)
            if len(tensor) == self.size or tensor.ndim > 1:
                return tensor.index_select(0 if len(tensor) == self.size else 1, index)
            return tensor.reshape(self.size, -1)[index].flatten()

        return map_tensors(lambda t: t if self.by_row(t) is None else remade(t, pick), self._batch)

    def repeated_rows(self) -> tuple[int, ...]:
        """List the rows whose first input equals another row's."""
        rows = self.by_row(next(iter(self.tensors.values()))) if self.size else None
        if rows is None:
            return ()
        values = real(rows.detach().as_subclass(Tensor)).reshape(self.size, -1).cpu().double()
        # Equal rows have equal weighted sums, and others hardly ever do.
        keys = (values * torch.arange(1, values.shape[1] + 1).sqrt()).sum(1).tolist()
        counts = Counter(keys)
        return tuple(row for row, key in enumerate(keys) if counts[key] > 1)
