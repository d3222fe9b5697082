"""The fused finiteness check: a fast pass that can only err towards alarm, and a close look."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fastnan.tensors.torch_internals import as_plain_tensors, l2_norms
from fastnan.tensors.values import stored_values

_TINY = 2**10
_PIECE = 2**20
_PLAIN = (Tensor, torch.nn.Parameter)
_READY_DTYPES = frozenset((torch.float32, torch.float64, torch.bfloat16))


def norms(tensors: Iterable[Tensor]) -> Sequence[Tensor]:
    """Take each tensor's L2 norm on its device. A NaN or inf anywhere makes the norm non-finite."""
    ready = _ready(tensors)
    return l2_norms(ready) if ready else []


def joined(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The same numbers in fewer tensors: on the CPU a call costs more than a tiny copy."""
    tiny: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in _ready(tensors):
        (tiny if tensor.ndim == 1 and tensor.is_cpu and tensor.numel() <= _TINY else others).append(tensor)
    if tiny:
        others.append(torch.cat(tiny))
    return others


def sentinels(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """One number a tensor, non-finite if any element is. On the CPU a sum is the fastest such number."""
    if not all(tensor.is_cpu for tensor in tensors):
        return norms(tensors)
    return [tensor.sum() for tensor in _ready(tensors)]


def _ready(tensors: Iterable[Tensor]) -> list[Tensor]:
    # float16 is widened because its norm would overflow on healthy values.
    return [
        t if type(t) in _PLAIN and t.dtype in _READY_DTYPES and t.layout is torch.strided else _widened(t)
        for t in tensors
    ]


def _widened(tensor: Tensor) -> Tensor:
    values = stored_values(tensor)
    return values if values.dtype in _READY_DTYPES else values.float()


def stack_scalars(scalars: Sequence[Tensor]) -> Tensor:
    """Join 0-d tensors on one device, an accelerator if any is, for work that must stay there."""
    devices = {scalar.device for scalar in scalars}
    if len(devices) > 1:
        device = min(devices, key=lambda device: (device.type == "cpu", str(device)))
        # Some accelerators have no float64.
        scalars = [scalar if scalar.device == device else scalar.float().to(device) for scalar in scalars]
    return torch.stack(list(scalars))


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Bring 0-d tensors to the host, with one sync for each accelerator that holds any."""
    devices = [scalar.device for scalar in scalars]
    if len(kinds := set(devices)) == 1:
        return torch.stack(list(scalars)).tolist()
    by_device = {one: iter(read([scalar for scalar in scalars if scalar.device == one])) for one in kinds}
    return [next(by_device[device]) for device in devices]


def read_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Bring the tensors' norms to the host, with one sync."""
    with torch.no_grad(), as_plain_tensors():
        return read(norms(tensors))


def suspects(named: Sequence[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Return the tensors that deserve a close look."""
    sizes, limit = read_norms([tensor for _, tensor in named]), overflow_limit(torch.float32)
    return [entry for entry, size in zip(named, sizes, strict=True) if not size < limit]


def overflow_limit(dtype: torch.dtype) -> float:
    """The size past which a square overflows. Narrow types are held to float32's limit."""
    return math.sqrt(torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32).max)


def count_nonfinite(tensor: Tensor) -> tuple[int, int]:
    """Count the NaNs and the infinities."""
    parts = pieces(stored_values(tensor))
    return int(sum(part.isnan().sum() for part in parts)), int(sum(part.isinf().sum() for part in parts))


def pieces(values: Tensor) -> Sequence[Tensor]:
    """Split a large tensor, so that the masks of a close look take little memory."""
    return [values] if values.numel() <= _PIECE else values.flatten().split(_PIECE)


def exact_norm(tensor: Tensor) -> float:
    """The L2 norm, free of overflow."""
    values = stored_values(tensor)
    largest = float(values.abs().max()) if values.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest
    return largest * float((values / largest).float().norm())


def as_number(value: Tensor | float) -> float:
    """A loss as one Python number; the mean, if it has many elements."""
    if not isinstance(value, Tensor):
        return float(value)
    values = stored_values(value)
    return float(values.cpu().double().mean()) if values.numel() else 0.0
