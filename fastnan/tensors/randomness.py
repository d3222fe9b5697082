"""Save and restore the random streams."""

import ctypes
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_MT19937_BYTES = 4 * (624 + 1)  # its key, and the position in it
_Window = ctypes.c_char * 16
_HAS_SPARE_NORMAL = 3  # a place in NumPy's state tuple


@dataclass(slots=True)
class RandomState:
    """The state of torch's, Python's and NumPy's global generators."""

    torch_cpu: Tensor
    torch_devices: dict[str, Tensor]
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def capture(cls, devices: Iterable[torch.device] = ()) -> Self:
        """Read the generators, those of the given accelerators included."""
        return cls(torch.get_rng_state(), _on_devices(devices), random.getstate(), np.random.get_state())

    def restore(self) -> None:
        """Rewind the generators."""
        torch.set_rng_state(self.torch_cpu)
        for name, state in self.torch_devices.items():
            torch.get_device_module(name).set_rng_state(state, torch.device(name))
        random.setstate(self.python)
        np.random.set_state(self.numpy)


class RandomRecorder:
    """Captures the random state on every step.

    Python's and NumPy's are slow to read and seldom move. Both are Mersenne twisters, in which a draw moves
    the position and anything else rewrites every word, so a few bytes of their memory tell.
    """

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._devices = [device for device in devices if device.type != "cpu"]
        self._python_source: Any = getattr(random.getstate, "__self__", None)
        self._numpy_source: Any = None
        self._python_window = _python_window(self._python_source)
        self._numpy_window: Any = None
        self._python: Any = None
        self._numpy: Any = None
        self._python_mark: object = None
        self._numpy_mark: object = None

    def capture(self) -> RandomState:
        """Read the generators."""
        window = self._python_window
        if window is None or (mark := (window.raw, self._python_source.gauss_next)) != self._python_mark:
            self._python, self._python_mark = random.getstate(), window and mark
        if (source := np.random.get_bit_generator()) is not self._numpy_source:  # type: ignore[attr-defined]
            self._numpy_source, self._numpy_window, self._numpy_mark = source, _numpy_window(source), None
        window = self._numpy_window
        # A spare normal draw is kept outside NumPy's memory, and can be used up unseen.
        if window is None or window.raw != self._numpy_mark or self._numpy[_HAS_SPARE_NORMAL]:
            self._numpy, self._numpy_mark = np.random.get_state(), window and window.raw
        on_devices = _on_devices(self._devices) if self._devices else {}
        return RandomState(torch.default_generator.get_state(), on_devices, self._python, self._numpy)


def _on_devices(devices: Iterable[torch.device]) -> dict[str, Tensor]:
    return {
        str(device): torch.get_device_module(device).get_rng_state(device)
        for device in devices
        if device.type not in ("cpu", "meta")
    }


def _python_window(generator: Any) -> Any:
    """The position and the first words, which follow the header that every object has."""
    is_known = type(generator) is random.Random and sys.implementation.name == "cpython"
    return _Window.from_address(id(generator) + object.__basicsize__) if is_known else None


def _numpy_window(generator: Any) -> Any:
    """The last words, and the position."""
    if type(generator) is not np.random.MT19937:
        return None
    return _Window.from_address(generator.ctypes.state_address + _MT19937_BYTES - ctypes.sizeof(_Window))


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
