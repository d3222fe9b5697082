"""Save and restore what a batch touches: buffers and attributes."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastnan.tensors.buffer_copies import BufferCopies, borrowed_or_copied, can_copy, copy_of, write_back
from fastnan.tensors.torch_internals import buffer_slots, child_slots, own_attributes

# Past these sizes an attribute is data, such as a vocabulary or a graph, and too dear to copy every step.
MAX_CONTAINER_LENGTH = 256
MAX_ATTRIBUTE_ELEMENTS = 2**20
_MAX_DEPTH = 3
_STATEFUL = (Tensor, list, tuple, dict, deque)


class Bindings:
    """Which tensor each buffer's name is bound to."""

    def __init__(self, names: dict[nn.Module, str], unbuilt: list[nn.Module]) -> None:
        self.unbuilt = unbuilt
        # A lazy module cannot go back to being unbuilt, so it is left out.
        # A module is never looked up or compared: a torchmetrics metric's hash changes, and its `==` is true.
        built = [(module, path) for module, path in names.items() if id(module) not in map(id, unbuilt)]
        self.slots = {module: dict(buffer_slots(module).items()) for module, _ in built}
        named = [
            (f"{path}.{name}".lstrip("."), buffer)
            for (_, path), slots in zip(built, self.slots.values(), strict=True)
            for name, buffer in slots.items()
            if buffer is not None and can_copy(buffer)
        ]
        self.tensors = [buffer for _, buffer in named]
        # Eight-bit floats have almost no kernels.
        self.floats = {
            name: b for name, b in named if (b.is_floating_point() or b.is_complex()) and b.element_size() > 1
        }


class ModuleList:
    """The modules under some roots, listed once because walking them on every batch is slow."""

    def __init__(self, *roots: nn.Module, others: Sequence[object] = ()) -> None:
        self.others = others  # no modules, but with state of the same kind
        self.names: dict[nn.Module, str] = {}
        for root in roots:
            for name, module in root.named_modules(prefix=type(root).__name__ if self.names else ""):
                self.names.setdefault(module, name)
        # torch's own layers keep their state in buffers, so only the others need searching.
        self.custom = [module for module in self.names if not type(module).__module__.startswith("torch.")]
        tables = [buffer_slots(module) for module in self.names]
        # A dict's view stays up to date, and is read without a Python call. A scripted module has no dict.
        self._views = [table.values() for table in tables if isinstance(table, dict)]
        self._scripted = [table for table in tables if not isinstance(table, dict)]
        # A scripted module's table is no dict, and never changes.
        self._child_tables = [table for table in map(child_slots, self.names) if isinstance(table, dict)]
        self._listed_children = list(map(dict, self._child_tables))
        self._bindings = Bindings(self.names, list(filter(_is_unbuilt, self.names)))
        self._identities = self._identify()

    def is_outdated(self) -> bool:
        """Has a layer been added, removed or replaced since?"""
        return self._child_tables != self._listed_children

    def restore_layers(self) -> None:
        """Take out the layers built since, so that they are built afresh, and put back those removed."""
        for table, saved in zip(self._child_tables, self._listed_children, strict=True):
            rebind(table, saved)

    def bindings(self) -> Bindings:
        """The buffers as they are bound now. Most steps rebind none, and reuse the last answer."""
        if (identities := self._identify()) != self._identities or self._bindings.unbuilt:
            self._bindings = Bindings(self.names, list(filter(_is_unbuilt, self._bindings.unbuilt)))
            self._identities = identities
        return self._bindings

    def _identify(self) -> list[int]:
        views = (
            [*self._views, *(table.values() for table in self._scripted)] if self._scripted else self._views
        )
        return list(map(id, chain.from_iterable(views)))


def _is_unbuilt(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


class Attributes:
    """Objects' attributes as they are now: bindings, and the contents of small containers and tensors."""

    def __init__(
        self, shallow: Iterable[Any] = (), deep: Iterable[Any] = (), device: str | None = None
    ) -> None:
        self._device = device
        self._containers: list[Any] = list(map(vars, shallow))
        self._contents: list[Any] = list(map(dict.copy, self._containers))
        self._lengths: list[tuple[list[Any], int]] = []
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        for owner in deep:
            for value in own_attributes(owner).values():
                if isinstance(value, _STATEFUL):
                    self._keep(value, _MAX_DEPTH)

    def _keep(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            is_weight = isinstance(value, nn.Parameter) or value.requires_grad
            if not is_weight and can_copy(value) and value.numel() <= MAX_ATTRIBUTE_ELEMENTS:
                self._values[id(value)] = (value, copy_of(value, self._device))
        elif len(value) > MAX_CONTAINER_LENGTH:
            if isinstance(value, list):
                self._lengths.append((value, len(value)))
        elif depth:
            if not isinstance(value, tuple):
                self._containers.append(value)
                self._contents.append(dict(value) if isinstance(value, dict) else list(value))
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, _STATEFUL):
                    self._keep(item, depth - 1)

    def restore(self) -> None:
        """Put everything back. May be called many times."""
        for container, contents in zip(self._containers, self._contents, strict=True):
            _refill(container, contents)
        for grown, length in self._lengths:
            del grown[length:]
        for tensor, saved in self._values.values():
            write_back(tensor, saved)


def rebind(table: MutableMapping[Any, Any], saved: Mapping[Any, Any]) -> None:
    """Make a table as it was. Only what changed is written, since some tables are read-only."""
    for key in set(table.keys()) - saved.keys():
        del table[key]
    for key, value in saved.items():
        if key not in table or table[key] is not value:
            table[key] = value


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        rebind(container, contents)
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        container.extend(contents)


class BufferChange(NamedTuple):
    """A buffer now, and its value when the snapshot was taken."""

    name: str
    before: Tensor | None
    now: Tensor


class Snapshot:
    """The state that a forward pass can change, other than parameters."""

    def __init__(
        self,
        modules: ModuleList,
        device: str | None = None,
        copies: BufferCopies | None = None,  # to reuse, which ends the snapshot that last used them
    ) -> None:
        self._modules, self._bindings = modules, modules.bindings()
        self._attributes = Attributes(
            [*self._bindings.slots, *modules.others], [*modules.custom, *modules.others], device
        )
        buffers = self._bindings.tensors
        if copies:
            self._values = copies.refresh(buffers)
        else:
            self._values = {id(b): copy_of(b, device) if device else borrowed_or_copied(b) for b in buffers}

    @property
    def buffers(self) -> list[Tensor]:
        """The buffers whose values it holds."""
        return self._bindings.tensors

    def restore(self) -> None:
        """Put everything back, in value and in binding. May be called many times."""
        self._attributes.restore()
        self._modules.restore_layers()
        for module, saved in self._bindings.slots.items():
            rebind(buffer_slots(module), saved)
        for buffer in self._bindings.tensors:
            write_back(buffer, self._values[id(buffer)])
        for module in self._bindings.unbuilt:
            if not _is_unbuilt(module) and callable(reset := getattr(module, "reset_running_stats", None)):
                reset()

    def float_buffers(self) -> Iterator[BufferChange]:
        """Pair each floating-point buffer with its saved value."""
        for name, now in self._modules.bindings().floats.items():
            yield BufferChange(name, self._values.get(id(self._bindings.floats.get(name))), now)
