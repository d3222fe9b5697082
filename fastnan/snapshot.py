"""Save and restore what a batch touches: buffers, attributes and the random streams."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastnan.torch_internals import as_plain_tensors, buffer_slots, own_attributes

# Past these sizes an attribute is data, such as a vocabulary or a graph, and too dear to copy every step.
MAX_CONTAINER_LENGTH = 256
MAX_ATTRIBUTE_ELEMENTS = 2**20
_MAX_DEPTH = 3
_STATEFUL = (Tensor, list, tuple, dict, deque)


class ModuleList:
    """The modules under some roots, listed once because walking them on every batch is slow."""

    def __init__(self, *roots: nn.Module) -> None:
        self.names: dict[nn.Module, str] = {}
        for root in roots:
            for name, module in root.named_modules():
                self.names.setdefault(module, name)
        self.lazy = [module for module in self.names if _is_unbuilt(module)]
        # torch's own layers keep their state in buffers, so only the others need searching.
        self.custom = [module for module in self.names if not type(module).__module__.startswith("torch.")]


def _is_unbuilt(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


class Attributes:
    """Objects' attributes as they are now: bindings, and the contents of small containers and tensors."""

    def __init__(
        self, shallow: Iterable[Any] = (), deep: Iterable[Any] = (), device: str | None = None
    ) -> None:
        self._device = device
        self._containers: list[tuple[Any, Any]] = [(vars(owner), vars(owner).copy()) for owner in shallow]
        self._lengths: list[tuple[list[Any], int]] = []
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        with torch.no_grad(), as_plain_tensors():
            for owner in deep:
                for value in own_attributes(owner).values():
                    if isinstance(value, _STATEFUL):
                        self._keep(value, _MAX_DEPTH)

    def _keep(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            is_weight = isinstance(value, nn.Parameter) or value.requires_grad
            if not is_weight and _can_copy(value) and value.numel() <= MAX_ATTRIBUTE_ELEMENTS:
                self._values[id(value)] = (value, _copy(value, self._device))
        elif len(value) > MAX_CONTAINER_LENGTH:
            if isinstance(value, list):
                self._lengths.append((value, len(value)))
        elif depth:
            if isinstance(value, dict):
                self._containers.append((value, dict(value)))
            elif not isinstance(value, tuple):
                self._containers.append((value, list(value)))
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, _STATEFUL):
                    self._keep(item, depth - 1)

    def restore(self) -> None:
        """Put everything back. May be called many times."""
        for container, contents in self._containers:
            _refill(container, contents)
        for grown, length in self._lengths:
            del grown[length:]
        for tensor, saved in self._values.values():
            _write_back(tensor, saved)


def _refill(container: Any, contents: Any) -> None:
    # Only what changed is written, since some containers are read-only.
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        container.extend(contents)


def _can_copy(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (is_lazy(tensor) or tensor.is_meta or tensor.is_nested)


def _copy(tensor: Tensor, device: str | None) -> Tensor:
    return tensor.clone() if device is None else tensor.to(device, copy=True)


def _write_back(tensor: Tensor, saved: Tensor) -> None:
    with torch.no_grad(), as_plain_tensors():
        saved = saved.to(tensor.device)
        if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
            tensor.data = saved.clone()
        elif not torch.equal(tensor, saved) and 0 not in tensor.stride():  # an expanded view refuses writes
            tensor.data.copy_(saved)


@dataclass(frozen=True)
class BufferChange:
    """A buffer now, and its value when the snapshot was taken."""

    name: str
    before: Tensor | None
    now: Tensor


class Snapshot:
    """The state that a forward pass can change, other than parameters."""

    def __init__(self, modules: ModuleList, device: str | None = None) -> None:
        self._modules = modules
        self._unbuilt = [module for module in modules.lazy if _is_unbuilt(module)]
        # A lazy module cannot go back to being unbuilt.
        built = [m for m in modules.names if m not in self._unbuilt] if self._unbuilt else modules.names
        self._attributes = Attributes(built, modules.custom, device)
        self._slots = [(module, dict(buffer_slots(module).items())) for module in built]
        with torch.no_grad(), as_plain_tensors():
            self._values = {
                id(buffer): _copy(buffer, device)
                for _, slots in self._slots
                for buffer in slots.values()
                if buffer is not None and _can_copy(buffer)
            }

    def restore(self) -> None:
        """Put everything back, in value and in binding. May be called many times."""
        self._attributes.restore()
        for module, saved in self._slots:
            slots = buffer_slots(module)
            for name in set(slots.keys()) - saved.keys():
                del slots[name]
            for name, buffer in saved.items():
                if name not in slots or slots[name] is not buffer:
                    slots[name] = buffer
                if buffer is not None and id(buffer) in self._values:
                    _write_back(buffer, self._values[id(buffer)])
        for module in self._unbuilt:
            if not _is_unbuilt(module) and callable(reset := getattr(module, "reset_running_stats", None)):
                reset()

    def float_buffers(self) -> Iterator[BufferChange]:
        """Pair each floating-point buffer with its saved value."""
        for module, saved in (*self._slots, *((module, {}) for module in self._unbuilt)):
            for name, now in buffer_slots(module).items():
                if now is not None and (now.is_floating_point() or now.is_complex()) and _can_copy(now):
                    prefix = self._modules.names[module]
                    before = self._values.get(id(saved.get(name)))
                    yield BufferChange(f"{prefix}.{name}" if prefix else name, before, now)


@dataclass(frozen=True)
class RandomState:
    """The state of torch's, Python's and NumPy's global generators."""

    torch_cpu: Tensor
    torch_devices: dict[str, Tensor]
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def capture(cls, devices: Iterable[torch.device] = ()) -> Self:
        """Read the generators, those of the given accelerators included."""
        on_devices = {
            str(device): torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        return cls(torch.get_rng_state(), on_devices, random.getstate(), np.random.get_state())

    def restore(self) -> None:
        """Rewind the generators."""
        torch.set_rng_state(self.torch_cpu)
        for name, state in self.torch_devices.items():
            torch.get_device_module(name).set_rng_state(state, torch.device(name))
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@contextmanager
def random_state_kept(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Leave the random streams where they were."""
    state = RandomState.capture(devices)
    try:
        yield
    finally:
        state.restore()
