"""A copy of any optimizer that can step without touching the real one."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from fastnan.tensors.nested.containers import Kind, kind_of, rebuilt


def innermost(optimizer: Any) -> Any:
    """Take off the wrappers that trainers put around an optimizer, which only hand the step on."""
    library = type(optimizer).__module__.partition(".")[0]
    if library in ("accelerate", "lightning", "pytorch_lightning") and hasattr(optimizer, "optimizer"):
        return innermost(optimizer.optimizer)
    return innermost(optimizer.opt) if library == "fastai" and "fwd_map" in vars(optimizer) else optimizer


def _is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(value, "param_groups")


def layers(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer, and those that it wraps, as Lookahead does."""
    yield optimizer
    for inner in {id(value): value for value in vars(optimizer).values() if _is_optimizer(value)}.values():
        if not any(value is optimizer for value in vars(inner).values()):
            yield from layers(inner)


def settings_of(optimizer: Any) -> list[MutableMapping[str, Any]]:
    """Each group's hyperparameters, where they can be changed. fastai's `param_groups` are copies."""
    *_, inner = layers(optimizer)
    return list(vars(inner).get("hypers") or inner.param_groups)


def states_of(optimizer: Any, weight: Tensor) -> list[MutableMapping[str, Any]]:
    """What the optimizer keeps for one weight."""
    tables = {id(table): table for layer in layers(optimizer) if (table := vars(layer).get("state"))}
    return [table[weight] for table in tables.values() if isinstance(table, Mapping) and weight in table]


def duplicate(value: Any, swaps: dict[int, Any]) -> Any:
    """Copy an optimizer and its containers. Tensors are shared, unless `swaps` has another under their id."""
    if id(value) in swaps:
        return swaps[id(value)]
    new: Any
    if isinstance(value, dict):
        swaps[id(value)] = new = copy.copy(value)
        new.clear()
        new.update({duplicate(key, swaps): duplicate(item, swaps) for key, item in value.items()})
    elif kind_of(type(value)) is Kind.SEQUENCE:
        swaps[id(value)] = new = rebuilt(value, {n: duplicate(item, swaps) for n, item in enumerate(value)})
    elif _is_optimizer(value):
        swaps[id(value)] = new = object.__new__(type(value))
        for name, item in vars(value).items():
            # Schedulers and guards put hooks and a `step` of their own on the real one.
            if name.endswith("_hooks") and isinstance(item, dict):
                vars(new)[name] = type(item)()
            elif not (callable(item) and callable(getattr(type(value), name, None))):
                vars(new)[name] = duplicate(item, swaps)
    else:
        return value
    return new
