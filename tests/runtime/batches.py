"""Batches as people build them. Each builder takes a list of samples, which are (image, label) pairs."""

import copy
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from fastcore.foundation import L
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate


def samples(n, bad=()):
    """Every value of a sample is its number, so that a row shows where it came from."""
    found = [(torch.full((3, 5, 6), float(item)), torch.full((1,), float(item))) for item in range(n)]
    for item in bad:
        found[item][0][1, 2, 3] = torch.nan
    return found


@dataclass(frozen=True, slots=True)
class Frozen:
    image: torch.Tensor
    label: torch.Tensor

    def doubled(self):
        return 2 * self.label


class Plain:
    def __init__(self, rows):
        self.image, self.label = default_collate(rows)
        self.names = [f"item {int(label)}" for label in self.label]
        self.batch_size = len(rows)


class AttrDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Store(MutableMapping):
    """Keeps its entries in an attribute, and knows its owner, as a graph library's storage does."""

    def __init__(self, owner=None, **entries):
        self._entries, self._owner = entries, owner and weakref.ref(owner)

    def __getitem__(self, key):
        return self._entries[key]

    def __setitem__(self, key, value):
        self._entries[key] = value

    def __delitem__(self, key):
        del self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class Graph:
    """Nodes, edges and a label behind `__getattr__`."""

    def __init__(self, **entries):
        self._store = Store(self, **entries)

    def __getattr__(self, name):
        if name.startswith("_") or name not in self._store:
            raise AttributeError(name)
        return self._store[name]

    def __copy__(self):
        new = object.__new__(type(self))
        new._store = Store(new, **copy.copy(self._store._entries))
        return new


def graph_of(image, label):
    """A ring of 3 to 5 nodes."""
    n = 3 + int(label) % 3
    edges = torch.stack([torch.arange(n), torch.arange(n).roll(1)])
    return Graph(x=image[1, :n], edge_index=edges, y=label)


def joined(graphs):
    sizes = torch.tensor([len(graph.x) for graph in graphs])
    starts = sizes.cumsum(0) - sizes
    return {
        "x": torch.cat([graph.x for graph in graphs]),
        "edge_index": torch.cat([g.edge_index + start for g, start in zip(graphs, starts, strict=True)], 1),
        "batch": torch.arange(len(graphs)).repeat_interleave(sizes),
        "y": torch.cat([graph.y for graph in graphs]),
    }


class Graphs(Graph):
    """A batch of graphs that can split itself."""

    @classmethod
    def from_data_list(cls, graphs):
        return cls(**joined(graphs))

    @property
    def num_graphs(self):
        return len(self.y)

    def to_data_list(self):
        nodes = [(self.batch == row).nonzero()[:, 0] for row in range(self.num_graphs)]
        edges = [self.edge_index[:, torch.isin(self.edge_index[0], own)] - own[0] for own in nodes]
        return [
            Graph(x=self.x[n], edge_index=e, y=y[None]) for n, e, y in zip(nodes, edges, self.y, strict=True)
        ]


def graphs(rows):
    batch = Graphs.from_data_list([graph_of(*row) for row in rows])
    return batch, batch.y


def graphs_with_node_targets(rows):
    batch, _ = graphs(rows)
    return batch, batch.y[batch.batch]


def ragged(image, label):
    return image[1, : 3 + int(label) % 3]


def images(rows):
    return [image for image, _ in rows]


def labels(rows):
    return torch.stack([label for _, label in rows])


# Batches from which rows can be taken out.
SEPARABLE = {
    "stacked": default_collate,
    "lists": lambda rows: (images(rows), [{"y": label} for _, label in rows]),
    "zipped": lambda rows: tuple(zip(*((x, {"labels": y}) for x, y in rows), strict=True)),
    "list beside a tensor": lambda rows: ([ragged(*row).T for row in rows], labels(rows)),
    "list of pairs": list,
    "fastai list": lambda rows: (L(images(rows)), labels(rows)),
    "list of dicts": lambda rows: [{"image": x, "label": y} for x, y in rows],
    "list of dataclasses": lambda rows: [Frozen(*row) for row in rows],
    "list of graphs": lambda rows: ([graph_of(*row) for row in rows], labels(rows)),
    "dict of lists": lambda rows: {"images": images(rows), "labels": [y for _, y in rows]},
    "dataclass": lambda rows: Frozen(*default_collate(rows)),
    "object": Plain,
    "namespace": lambda rows: SimpleNamespace(**vars(Plain(rows))),
    "attribute dict": lambda rows: AttrDict(x=torch.stack(images(rows)), y=labels(rows)),
    "mapping": lambda rows: Store(x=torch.stack(images(rows)), y=labels(rows)),
    "views": lambda rows: ([torch.stack(images(rows))] * 5, labels(rows)),
    "time first": lambda rows: (torch.stack([x[1] for x in images(rows)], 1), labels(rows)),
    "flat targets": lambda rows: (
        torch.stack([x[1] for x in images(rows)]),
        labels(rows).expand(-1, 5).flatten(),
    ),
    "packed": lambda rows: (pack_sequence([ragged(*r) for r in rows], enforce_sorted=False), labels(rows)),
    "graphs": graphs,
    "graphs with node targets": graphs_with_node_targets,
}
# Batches whose rows can only be read.
TIED = {
    "graph object": lambda rows: Graph(**joined([graph_of(*row) for row in rows])),
    "graph tuple": lambda rows: tuple(joined([graph_of(*row) for row in rows]).values()),
}
