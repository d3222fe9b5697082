"""What a cause is worked out from, and what it comes to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from fastnan_lint.catalogue import Code
from torch import Tensor

from fastnan.diagnosis.tracing.calls import Call
from fastnan.tensors.values import dense, real


@dataclass(frozen=True)
class Cause:
    """Why a value was born, in plain words, and what to do about it."""

    text: str
    hint: str | None = None
    rule: Code | None = None
    is_overflow: bool = False


UNKNOWN = Cause("it returned non-finite values, for a reason that fastnan does not know")


@dataclass(frozen=True)
class Evidence:
    """A call, and the elements of one of its outputs that need explaining."""

    call: Call
    output: Tensor
    elements: Tensor
    from_mask: bool = False  # the call was given an intended infinity

    @property
    def op(self) -> str:
        """The operator's name."""
        return self.call.operator.name

    def at(self, position: int) -> Tensor:
        """Return an element-wise operator's argument at the elements in question."""
        return numbers(self.call.args[position], self.elements).expand(self.elements.shape)[self.elements]

    def share(self, chosen: Tensor) -> str:
        """Count the chosen elements, as in "3 of 512 elements"."""
        return count(chosen, self.elements.numel())


Rule = Callable[[Evidence], Cause | None]


def numbers(argument: Any, like: Tensor) -> Tensor:
    """Return a tensor or Python argument as real numbers that can be compared."""
    values = dense(argument) if isinstance(argument, Tensor) else torch.tensor(argument)
    if values is None:  # a ZeroTensor
        values = torch.zeros(())
    values = real(values).to(like.device)
    return values if values.is_floating_point() else values.float()


def count(chosen: Tensor, total: int | None = None) -> str:
    """Count marked elements, as in "3 of 512 elements"."""
    total = chosen.numel() if total is None else total
    return "its only element" if total == 1 else f"{int(chosen.count_nonzero())} of {total} elements"
