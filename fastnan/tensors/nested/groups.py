"""Batches whose samples are concatenated, with a vector that says whose each entry is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastnan.tensors.nested.counting import Piece
from fastnan.tensors.nested.row_holders import Bundled
from fastnan.tensors.nested.walk import Path

_OWNERS_NAME = re.compile(r"batch|(batch|graph|sample)_(ids?|idx|index|indices|indicator)|node_graph")


@dataclass
class Groups:
    """The row of each node, point or box."""

    size: int
    owners: Tensor  # on the CPU
    edge_lists: list[Tensor]

    def owners_of(self, path: Path, tensor: Tensor) -> Tensor | None:
        """Say whose each entry of a tensor is, if it has one for each node or for each edge."""
        if len(tensor) == self.size:
            return None
        if len(tensor) == len(self.owners) and "edge" not in str(path[-1:]):
            return self.owners
        sources = next((edges[0].cpu() for edges in self.edge_lists if edges.size(1) == len(tensor)), None)
        is_in_range = sources is not None and 0 <= sources.min() <= sources.max() < len(self.owners)
        return self.owners[sources] if is_in_range else None


def is_index(tensor: Tensor) -> bool:
    """Tell whether torch would take a tensor as indices."""
    return tensor.dtype in (torch.int32, torch.int64) and tensor.layout is torch.strided


def find_groups(
    tensors: Mapping[Path, Tensor], inputs: Sequence[Piece], targets: Sequence[Piece], expected: int | None
) -> Groups | None:
    """Look for that vector. Sorted labels look just like it, so something else must bear it out."""
    pieces = [*inputs, *targets]
    bundled = next((piece.length for piece in pieces if Bundled.count(piece.node) is not None), None)
    counts = {bundled} if bundled else {expected, *(piece.length for piece in targets)}
    lists = [piece.path for piece in pieces if piece.inside]
    loose = {path: t for path, t in tensors.items() if not any(path[: len(own)] == own for own in lists)}
    given = [piece.node for piece in targets]
    edge_lists = [
        t for t in loose.values() if is_index(t) and t.shape[:-1] == (2,) and all(t is not y for y in given)
    ]
    for path, tensor in loose.items():
        is_named = bool(path and _OWNERS_NAME.fullmatch(str(path[-1])))
        is_likely = is_index(tensor) and len(tensor) not in counts and len(tensor) == pieces[0].length
        if tensor.ndim != 1 or len(tensor) == expected or not (is_named or is_likely):
            continue
        owners = tensor.detach().cpu().long()
        steps, count = owners.diff(prepend=owners.new_zeros(1)), int(owners[-1]) + 1
        if steps.min() < 0 or not torch.equal(owners, tensor.cpu()):
            continue
        if is_named and not (bundled or edge_lists) and count <= pieces[0].length != len(owners):
            return Groups(pieces[0].length, owners, [])  # stacked images, say, of which some have no box
        has_every_row = owners[0] == 0 and steps.max() <= 1 and count < len(owners)
        if has_every_row and (count in counts or (is_named and edge_lists and not bundled)):
            return Groups(count, owners, edge_lists)
    return None
