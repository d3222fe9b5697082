"""Every private torch name that fastnan uses. `test_torch_internals.py` fails when one moves."""

from collections.abc import MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn


def l2_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Take each tensor's L2 norm, in one fused call where the device has one."""
    return torch._foreach_norm(list(tensors))


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Bypass subclasses' `__torch_function__`, which costs more than a small operation does."""
    return torch._C.DisableTorchFunctionSubclass()  # type: ignore[no-any-return]


def buffer_slots(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Return the module's own table of buffers, the ones set to None included."""
    return module._buffers


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped, or the module itself."""
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else inner
