"""Save and restore the random streams."""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_MT19937_BYTES = 4 * (624 + 1)  # its key, and the position in it
_HAS_SPARE_NORMAL = 3  # a place in NumPy's state tuple


@dataclass(frozen=True)
class RandomState:
    """The state of torch's, Python's and NumPy's global generators."""

    torch_cpu: Tensor
    torch_devices: dict[str, Tensor]
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def capture(cls, devices: Iterable[torch.device] = (), numpy: Any = None) -> Self:
        """Read the generators, those of the given accelerators included, and NumPy's unless it is given."""
        on_devices = {
            str(device): torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        return cls(torch.get_rng_state(), on_devices, random.getstate(), numpy or np.random.get_state())

    def restore(self) -> None:
        """Rewind the generators."""
        torch.set_rng_state(self.torch_cpu)
        for name, state in self.torch_devices.items():
            torch.get_device_module(name).set_rng_state(state, torch.device(name))
        random.setstate(self.python)
        np.random.set_state(self.numpy)


class RandomRecorder:
    """Captures the random state on every step. NumPy's is slow to read and seldom moves, so it is reused."""

    def __init__(self) -> None:
        self._numpy: Any = None
        self._numpy_memory: bytes | None = None

    def capture(self, devices: Iterable[torch.device]) -> RandomState:
        """Read the generators."""
        generator, memory = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
        if type(generator) is np.random.MT19937:
            memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
        # A spare normal draw is kept outside that memory, and can be used up unseen.
        if memory is None or memory != self._numpy_memory or self._numpy[_HAS_SPARE_NORMAL]:
            self._numpy, self._numpy_memory = np.random.get_state(), memory
        return RandomState.capture(devices, self._numpy)


@contextmanager
def random_state_kept(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Leave the random streams where they were."""
    state = RandomState.capture(devices)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Draw from a seed, then put the random streams back. Unused kinds of device are left alone."""
    backends = {d.type: torch.get_device_module(d) for d in devices if d.type not in ("cpu", "meta")}
    kept = [
        torch.device(kind, n) for kind, backend in backends.items() for n in range(backend.device_count())
    ]
    with random_state_kept(kept):
        torch.default_generator.manual_seed(seed)
        for backend in backends.values():
            (getattr(backend, "manual_seed_all", None) or backend.manual_seed)(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield


def generator_rewinds(owners: Iterable[object]) -> list[Callable[[], Any]]:
    """For each generator that these objects hold, a function that rewinds it to where it is now."""
    return [rewind for owner in owners for value in vars(owner).values() if (rewind := _rewinder(value))]


def _rewinder(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None
