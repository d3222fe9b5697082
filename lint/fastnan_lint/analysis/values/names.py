"""What a local name stands for, through import aliases and star imports."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import libcst as cst

_NUMPY_STAR = {"np": "numpy", "math": "math"}
_TORCH_STAR = {"torch": "torch", "F": "torch.nn.functional", "nn": "torch.nn", "Tensor": "torch.Tensor"}
_FASTAI_STAR = {**_NUMPY_STAR, **_TORCH_STAR, "tensor": "torch.tensor", "array": "numpy.array"}
_STAR_FUNCTIONS = (
    "log log2 log10 log1p exp expm1 sqrt power sin cos tan tanh acos asin atan atanh arccos arcsin arctan "
    "arctanh isnan inf nan pi"
)


def star_names(module: str) -> Mapping[str, str]:
    """Return the numerical names that `from module import *` brings, each with its dotted name."""
    if module.partition(".")[0] in ("fastai", "fastbook"):
        return _FASTAI_STAR
    if module in ("math", "numpy", "torch", "pylab"):
        origin = "numpy" if module == "pylab" else module
        return {name: f"{origin}.{name}" for name in _STAR_FUNCTIONS.split()}
    return {}


def dotted_text(node: cst.CSTNode | None) -> str | None:
    """Return `a.b.c` for a chain of attributes on a name, as written, and None for anything else."""
    parts = []
    while isinstance(node, cst.Attribute):
        parts.append(node.attr.value)
        node = node.value
    if not isinstance(node, cst.Name):
        return None
    return ".".join([node.value, *reversed(parts)])


@dataclass(frozen=True)
class Names:
    """The imported names that are visible at one place."""

    imports: Mapping[str, str]  # local name -> dotted name, such as "F" -> "torch.nn.functional"
    bound: Container[str] = frozenset()  # every visible name, imported or not

    def resolve(self, node: cst.CSTNode) -> str | None:
        """Return the dotted name of a name, an attribute or a call's callee, if it starts at an import."""
        text = dotted_text(node.func if isinstance(node, cst.Call) else node)
        if text is None:
            return None
        head, dot, rest = text.partition(".")
        return self.imports[head] + dot + rest if head in self.imports else None

    def spelling(self, dotted: str) -> str | None:
        """Return the shortest way to write `dotted` here, or None if it needs a new import."""
        spellings = [
            local + dotted[len(target) :]
            for local, target in self.imports.items()
            if dotted == target or dotted.startswith(target + ".")
        ]
        return min(spellings, key=lambda text: (text.count("."), len(text), text), default=None)
