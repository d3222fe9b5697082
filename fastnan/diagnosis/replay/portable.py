"""Turn nested values into what `torch.load(weights_only=True)` accepts, and back.

A value becomes a number, a string, None, or a dict whose "is" says what it was. Reading one back imports
nothing: a class that the process has not loaded gives way to its plain counterpart.
"""

import dataclasses
import sys
from collections import UserDict, deque, namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastnan.tensors.torch_internals import as_plain_tensors

_SCALARS: tuple[type, ...] = (bool, int, float, str, bytes)
_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
Placer = Callable[[Tensor, str], Tensor]  # given a tensor and the device that it was saved from


def pack(value: Any) -> Any:
    """Copy a value into portable form. An object of any other kind is left out, and comes back as None."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None:
        return None
    for kind in _SCALARS:
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Tensor):
        return _pack_tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"is": "array", "values": torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        items = [[pack(key), pack(item)] for key, item in value.items()]
        return {"is": "dict", "class": _class_name(value), "items": items}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: pack(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
        return {"is": "dataclass", "name": type(value).__name__, "fields": fields}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        fields = {name: pack(item) for name, item in value._asdict().items()}
        return {"is": "namedtuple", "name": type(value).__name__, "fields": fields}
    if isinstance(value, deque):
        return {"is": "deque", "items": [pack(item) for item in value], "maxlen": value.maxlen}
    if isinstance(value, Sequence):
        return {
            "is": "tuple" if isinstance(value, tuple) else "list",
            "items": [pack(item) for item in value],
        }
    return None


def _pack_tensor(tensor: Tensor) -> dict[str, Any]:
    with as_plain_tensors():
        values = tensor.detach().to("cpu", copy=True)
    # fastai's subclasses carry metadata, such as an image's size.
    metadata = {name: pack(item) for name, item in vars(tensor).items() if not isinstance(item, Tensor)}
    return {
        "is": "tensor",
        "values": values,
        "device": str(tensor.device),
        "requires_grad": tensor.requires_grad,
        "class": _class_name(tensor),
        "metadata": {name: item for name, item in metadata.items() if item is not None},
    }


def unpack(packed: Any, place: Placer | None = None, records: Sequence[type] = ()) -> Any:
    """Rebuild a value, with fresh tensors. Dataclasses named like one of `records` become that class."""
    if not isinstance(packed, dict):
        return packed

    def inner(item: Any) -> Any:
        return unpack(item, place, records)

    fields = {name: inner(item) for name, item in packed.get("fields", {}).items()}
    match packed["is"]:
        case "tensor":
            return _unpack_tensor(packed, place)
        case "array":
            return packed["values"].numpy().copy()
        case "dict":
            items = {inner(key): inner(item) for key, item in packed["items"]}
            wrapper = _loaded_class(packed["class"], UserDict)  # a tokenizer's output is one
            return items if wrapper is None else wrapper(items)
        case "dataclass":
            known = (record for record in records if record.__name__ == packed["name"])
            return (next(known, None) or dataclasses.make_dataclass(packed["name"], fields))(**fields)
        case "namedtuple":
            return namedtuple(packed["name"], fields, rename=True)(*fields.values())
        case "deque":
            return deque(map(inner, packed["items"]), packed["maxlen"])
    return _SEQUENCES[packed["is"]](map(inner, packed["items"]))


def _unpack_tensor(packed: dict[str, Any], place: Placer | None) -> Tensor:
    tensor: Tensor = packed["values"].clone()
    if place is not None:
        tensor = place(tensor, packed["device"])
    subclass = _loaded_class(packed["class"], Tensor)
    if subclass not in (None, Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
        tensor = tensor.as_subclass(subclass)
        vars(tensor).update({name: unpack(item) for name, item in packed["metadata"].items()})
    tensor.requires_grad = packed["requires_grad"]
    return tensor


def _class_name(value: Any) -> list[str]:
    return [type(value).__module__, type(value).__name__]


def _loaded_class(name: list[str], base: type) -> Any:
    module = sys.modules.get(name[0])
    found = None if module is None else vars(module).get(name[1])
    return found if isinstance(found, type) and issubclass(found, base) else None
