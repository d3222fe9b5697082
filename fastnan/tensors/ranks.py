"""Let the ranks of a DDP run decide together. Outside DDP there is one rank and no collective."""

from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastnan.tensors.torch_internals import uncompiled

T = TypeVar("T")
PARALLEL_WRAPPERS = (DistributedDataParallel, DataParallel)


class Ranks:
    """The process group that trains `model`."""

    def __init__(self, model: nn.Module) -> None:
        wrapper = uncompiled(model)
        self._group = wrapper.process_group if isinstance(wrapper, DistributedDataParallel) else None
        self.count = 1 if self._group is None else dist.get_world_size(self._group)
        self.own = 0 if self._group is None else dist.get_rank(self._group)

    def mean(self, values: Tensor) -> list[float]:
        """Average a small tensor over the ranks, and read it."""
        if self.count > 1:
            dist.all_reduce(values, group=self._group)
        return [value / self.count for value in values.tolist()]

    def gather(self, value: T) -> list[T]:
        """Collect one picklable value from each rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values


def bare(model: nn.Module) -> nn.Module:
    """Return the model without its DDP, DataParallel and `torch.compile` wrappers."""
    model = uncompiled(model)
    return bare(model.module) if isinstance(model, PARALLEL_WRAPPERS) else model
