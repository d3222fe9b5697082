"""Load and transform items again, and leave datasets, transforms and random streams as they were."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fastnan.diagnosis.replay.isolation import Isolation
from fastnan.diagnosis.replay.sandbox import Sandbox
from fastnan.tensors.nested.containers import attributes, is_foreign
from fastnan.tensors.randomness import generator_rewinds, random_state_kept
from fastnan.tensors.snapshot import MAX_CONTAINER_LENGTH, Attributes

_MAX_VISITED = 4096
_MAX_COPIED_BYTES = 2**26


@contextmanager
def without_trace(*owners: Any, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Undo what the block does to these objects, to those that they hold, and to any tensor."""
    held = reachable(owners)
    objects = [value for value in held if _has_state(value)]
    modules = [value for value in objects if isinstance(value, nn.Module)]
    with ExitStack() as undo:
        undo.enter_context(random_state_kept(devices))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(np.errstate(all="ignore"))
        undo.callback(Attributes(shallow=objects, deep=objects).restore)
        if modules:
            undo.callback(Isolation(modules, devices).restore)
        for rewind in generator_rewinds([*objects, _Holder(held)]):
            undo.callback(rewind)
        _protect([value for value in held if isinstance(value, np.ndarray)], undo)
        sandbox = Sandbox()
        undo.callback(sandbox.undo)
        with sandbox:
            yield


class _Holder:
    """Shows values as attributes, wherever they were found."""

    def __init__(self, values: list[Any]) -> None:
        vars(self).update({str(number): value for number, value in enumerate(values)})


def reachable(owners: Iterable[Any]) -> list[Any]:
    """List what these objects hold, nearest first: transforms, their parts, and what functions refer to."""
    found = list({id(owner): owner for owner in owners}.values())
    seen = set(map(id, found))
    for value in found:
        for inner in _held_by(value):
            is_plain = isinstance(inner, str | int | float | bytes | type | ModuleType | None)
            if not is_plain and id(inner) not in seen and len(found) < _MAX_VISITED:
                seen.add(id(inner))
                found.append(inner)
    return found


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        entries = value.values() if isinstance(value, dict) else value
        return entries if len(value) <= MAX_CONTAINER_LENGTH else ()
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return _used_by(value)
    if not _has_state(value):
        return ()
    methods = (vars(type(value)).get(name) for name in ("__getitem__", "__call__", "forward", "before_batch"))
    return *attributes(value).values(), *methods


def _used_by(function: FunctionType) -> Iterator[Any]:
    """Yield the closure's values, and the globals that are data or random generators."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not bound yet
            continue
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, np.ndarray) or generator_rewinds([_Holder([value])]):
            yield value


def _has_state(value: Any) -> bool:
    is_data = isinstance(value, torch.Tensor | torch.optim.Optimizer | type | list | tuple | dict)
    return (
        not (is_data or is_foreign(type(value))) and hasattr(type(value), "__weakref__") and _has_dict(value)
    )


def _has_dict(value: Any) -> bool:
    return type(value).__dictoffset__ != 0


def _protect(arrays: list[np.ndarray[Any, Any]], undo: ExitStack) -> None:
    """A transform may write to a view of the stored data. Copy small arrays, and lock the others."""
    room = _MAX_COPIED_BYTES
    for array in arrays:
        if not array.flags.writeable:
            continue
        if array.nbytes <= room and not isinstance(array, np.memmap):
            room -= array.nbytes
            undo.callback(np.copyto, array, array.copy())
        else:
            array.flags.writeable = False
            undo.callback(array.setflags, write=True)
