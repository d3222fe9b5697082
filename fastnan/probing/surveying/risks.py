"""The operators that can turn finite operands into a NaN, and how far an operand is from doing so."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastnan.diagnosis.replay.operators import Operator, names


class Hazard(NamedTuple):
    """Which operand matters, and its distance from the edge: 0 on it, and negative beyond."""

    position: int
    margin: Callable[[Tensor], Tensor] | None = None  # None where no one number says it
    # Beyond a pole all is well again, and only size leads to an overflow.
    edge: Literal["boundary", "pole", "overflow"] = "boundary"


def _below_overflow(values: Tensor) -> Tensor:
    return math.log(torch.finfo(values.dtype).max) - values


_POSITIVE = Hazard(0, lambda values: values)
ANGLES = names("atan2 angle")
_HAZARDS = {
    **dict.fromkeys(names("log log2 log10 sqrt rsqrt lgamma digamma"), _POSITIVE),
    **dict.fromkeys(names("acos asin atanh erfinv"), Hazard(0, lambda values: 1 - values.abs())),
    **dict.fromkeys(names("exp expm1"), Hazard(0, _below_overflow, "overflow")),
    **dict.fromkeys(names("sinh cosh"), Hazard(0, lambda values: _below_overflow(values.abs()), "overflow")),
    **dict.fromkeys(ANGLES | names("exp2 std std_mean"), Hazard(0)),
    "log1p": Hazard(0, lambda values: values + 1),
    "acosh": Hazard(0, lambda values: values - 1),
    "logit": Hazard(0, lambda values: values.minimum(1 - values)),
    "xlogy": Hazard(1, lambda values: values),
    "div": Hazard(1, torch.abs, "pole"),
    "reciprocal": Hazard(0, torch.abs, "pole"),
}


def hazard_of(operator: Operator, args: tuple[Any, ...]) -> Hazard | None:
    """Return what could go wrong in this call, if anything."""
    if operator.name == "pow":
        hazard = _hazard_of_power(args[1])
    else:
        hazard = Hazard(0) if operator.is_decomposition else _HAZARDS.get(operator.name)
    operand = args[hazard.position] if hazard else None
    return hazard if isinstance(operand, Tensor) and operand.layout is torch.strided else None


def _hazard_of_power(exponent: Any) -> Hazard | None:
    if not isinstance(exponent, int | float) or exponent % 1:
        return _POSITIVE
    return _HAZARDS["reciprocal"] if exponent < 0 else None
