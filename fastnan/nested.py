"""Reach the tensors in a nested batch or model output.

torch's pytree is private, and treats fastai's `L` and a tokenizer's output as leaves.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, tuple | list):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, Sequence) and hasattr(node, "append") and not isinstance(node, bytearray):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return []


def tensors_with_paths(node: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yield each tensor with the keys that lead to it."""
    if isinstance(node, Tensor):
        yield path, node
    else:
        for key, child in _children(node):
            yield from tensors_with_paths(child, (*path, key))


def tensors_in(node: Any) -> list[Tensor]:
    """List the tensors, in order."""
    return [tensor for _, tensor in tensors_with_paths(node)]


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """Rebuild `node` with `function` applied to each tensor. Containers keep their types."""
    if isinstance(node, Tensor):
        return function(node)
    if type(node) is tuple:  # the usual batch, on every step
        return tuple([map_tensors(function, child) for child in node])
    children = {key: map_tensors(function, child) for key, child in _children(node)}
    if not children:
        # An empty container may be filled later, so it is copied too.
        return copy.copy(node) if isinstance(node, dict | list) else node
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(children.values())
    if isinstance(node, tuple) and hasattr(node, "__dict__"):
        # A subclass's constructor may take anything, so go round it.
        rebuilt: Any = tuple.__new__(type(node), children.values())
        vars(rebuilt).update(vars(node))
        return rebuilt
    if isinstance(node, Sequence):
        return type(node)(list(children.values()))  # type: ignore[call-arg]
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return children
    rebuilt = copy.copy(node)
    for key, child in children.items():
        if isinstance(node, Mapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def copy_to_cpu(node: Any) -> Any:
    """Copy every tensor to the CPU, free of its graph."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), node)


def batch_size(batch: Any) -> int:
    """The length of the first tensor. Tensors of another length are taken to be shared by all rows."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def nonfinite_rows(batch: Any, n_rows: int) -> list[int]:
    """List the rows that hold a NaN or inf, with one host sync."""
    flags = [
        ~tensor.as_subclass(Tensor).to_dense().isfinite().reshape(n_rows, -1).all(1)
        for tensor in tensors_in(batch)
        if (tensor.is_floating_point() or tensor.is_complex())
        and tensor.numel()
        and _has_rows(tensor, n_rows)
    ]
    if not flags:
        return []
    is_bad = torch.stack([flag.to(flags[0].device) for flag in flags]).any(0).tolist()
    return [row for row in range(n_rows) if is_bad[row]]


def select_rows(batch: Any, rows: Sequence[int], n_rows: int) -> Any:
    """Keep only these rows."""

    def select(tensor: Tensor) -> Tensor:
        if not _has_rows(tensor, n_rows):
            return tensor
        return tensor.index_select(0, torch.tensor(rows, dtype=torch.long, device=tensor.device))

    return map_tensors(select, batch)


def _has_rows(tensor: Tensor, n_rows: int) -> bool:
    return tensor.ndim > 0 and len(tensor) == n_rows
