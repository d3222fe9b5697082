"""Look at a tensor's values, whatever its layout or dtype. Call these with subclasses bypassed."""

import cmath
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fastnan.tensors.sharding import own_shard
from fastnan.tensors.torch_internals import as_plain_tensors, has_own_memory, sparse_values

Kind = Literal["nan", "+inf", "-inf"]


def dense(tensor: Tensor) -> Tensor | None:
    """Return the dense tensor that holds the values, or None where there is none to read."""
    if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized:
        return None
    if not has_own_memory(tensor):
        return None
    return tensor if tensor.layout is torch.strided else sparse_values(tensor)


def floats(value: Any) -> Tensor | None:
    """Return the dense values of a floating-point or complex tensor, or None for anything else."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    # Eight-bit floats have almost no kernels.
    return dense(value) if value.element_size() > 1 else None


def stored_values(tensor: Tensor) -> Tensor:
    """Return the numbers that this rank holds as a dense real tensor, which is empty if none can be read."""
    tensor = own_shard(tensor).detach()
    if tensor.is_meta or tensor.is_nested or "float4" in str(tensor.dtype):
        return torch.empty(0)
    if tensor.layout is not torch.strided:
        tensor = sparse_values(tensor.coalesce() if tensor.is_sparse else tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def local_numbers(tensor: Tensor) -> Tensor | None:
    """Return a floating-point tensor's `stored_values`, or None where it has none in memory of its own."""
    if is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = None if dense(own_shard(tensor)) is None else stored_values(tensor)
    return values if values is not None and values.numel() else None


def remade(tensor: Tensor, change: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
    """Make a new leaf from a tensor's values, with its subclass and the metadata that fastai hangs on it."""
    with as_plain_tensors():
        new = change(tensor.detach())
        if type(new) is not type(tensor):
            new = new.as_subclass(type(tensor))
        vars(new).update({name: value for name, value in vars(tensor).items() if name not in vars(new)})
        new.requires_grad = tensor.requires_grad
    return new


def laid_out_like(original: Tensor, values: Tensor) -> Tensor:
    """Return the values with another tensor's strides, since fused kernels insist on aligned ones."""
    is_comparable = dense(original) is original and dense(values) is values and values.shape == original.shape
    if not is_comparable or values.stride() == original.stride() or not values.numel():
        return values
    sizes = list(zip(original.shape, original.stride(), strict=True))
    memory = values.new_zeros(1 + sum((size - 1) * stride for size, stride in sizes))
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for _, stride in sizes)
    result = memory.as_strided(original.shape, original.stride())
    result[once].copy_(values[once])
    return result


def real(tensor: Tensor) -> Tensor:
    """Return values that can be ordered: a complex tensor's magnitudes."""
    return tensor.abs() if tensor.is_complex() else tensor


def is_finite(tensor: Tensor) -> bool:
    """Tell whether a tensor holds no NaN and no infinity."""
    values = floats(tensor)
    # A sum is the fastest pass, and can only err towards alarm.
    if values is None or cmath.isfinite(values.sum().item()):
        return True
    if values.is_complex():
        return bool(values.isfinite().all())
    return math.isfinite(values.amax().item()) and math.isfinite(values.amin().item())


def non_finite(values: Tensor) -> Tensor:
    """Mark the non-finite elements."""
    # Several times faster than `isfinite`, which makes four passes.
    return (values * 0).bool()


def by_kind(values: Tensor, among: Tensor) -> Iterator[tuple[Kind, Tensor]]:
    """Split the marked non-finite elements into NaNs and the two infinities."""
    nan = values.isnan()
    negative = ~nan & (values.real < 0)
    kinds: dict[Kind, Tensor] = {"nan": nan, "+inf": ~(nan | negative), "-inf": negative}
    for kind, elements in kinds.items():
        if (chosen := elements & among).any():
            yield kind, chosen


def only_minus_inf(values: Tensor) -> bool:
    """Tell whether every non-finite element is -inf, as in a mask."""
    return not values.is_complex() and bool(values.amax() < math.inf)


def magnitude(tensor: Tensor) -> float:
    """Return the largest finite absolute value."""
    values = floats(tensor)
    if values is None or not values.numel():
        return 0.0
    values = real(values)
    if not is_finite(values):
        values = values.nan_to_num(0.0, 0.0, 0.0)
    return float(max(values.amax().item(), -values.amin().item()))


def dtype_name(dtype: torch.dtype) -> str:
    """Name a dtype without the `torch.` before it."""
    return str(dtype).removeprefix("torch.")
