"""Reach the tensors in a nested batch or model output.

torch's pytree is private, and treats fastai's `L` and a tokenizer's output as leaves.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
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
    return _rebuilt(node, {key: map_tensors(function, child) for key, child in _children(node)})


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    """A container like `node`. A subclass's constructor may take anything, so built-in types go round it."""
    rebuilt: Any
    if isinstance(node, tuple) and children:
        rebuilt = (
            tuple.__new__(type(node), children.values())
            if _is_python_class(node)
            else type(node)(children.values())
        )
    elif isinstance(node, list):
        rebuilt = list.__new__(type(node))
        list.extend(rebuilt, children.values())
    elif not children and not isinstance(node, dict):  # an empty dict may be filled later, so it is copied
        return node
    elif isinstance(node, Sequence):
        return type(node)(list(children.values()))  # type: ignore[call-arg]
    else:
        return _refilled(node, children)
    if hasattr(node, "__dict__"):
        vars(rebuilt).update(vars(node))
    return rebuilt


def _is_python_class(node: tuple[Any, ...]) -> bool:
    return not hasattr(node, "n_sequence_fields")  # unlike what `torch.max` returns


def _refilled(node: Any, children: dict[Any, Any]) -> Any:
    try:
        rebuilt = copy.copy(node)
        for key, child in children.items():
            if isinstance(node, Mapping):
                rebuilt[key] = child
            else:
                object.__setattr__(rebuilt, key, child)
    except Exception:  # read-only, and each library says so in its own way
        return children
    return rebuilt


def copy_to_cpu(node: Any) -> Any:
    """Copy every tensor to the CPU, free of its graph."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), node)


def batch_size(batch: Any) -> int:
    """The length of the first tensor. Tensors of another length are taken to be shared by all rows."""
    return next((tensor.size(0) for tensor in tensors_in(batch) if tensor.ndim), 0)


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


def select_rows(batch: Sequence[Any], rows: Sequence[int], n_rows: int) -> tuple[Any, ...]:
    """Keep only these rows, of tensors and of what travels beside them, such as a list of names."""

    def select(node: Any) -> Any:
        if isinstance(node, Tensor):
            index = torch.tensor(rows, dtype=torch.long, device=node.device)
            return node.index_select(0, index) if _has_rows(node, n_rows) else node
        if isinstance(node, np.ndarray):
            return node[list(rows)] if node.shape[:1] == (n_rows,) else node
        children = _children(node)
        if isinstance(node, Sequence) and len(children) == n_rows and not tensors_in(node):
            return _rebuilt(node, {row: node[kept] for row, kept in enumerate(rows)})
        return _rebuilt(node, {key: select(child) for key, child in children})

    return tuple(map(select, batch))


def _has_rows(tensor: Tensor, n_rows: int) -> bool:
    return tensor.ndim > 0 and not tensor.is_nested and len(tensor) == n_rows
