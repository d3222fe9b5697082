"""What the engine hands to the command line and to the fixes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import libcst as cst

from fastnan_lint.analysis.values.names import Names
from fastnan_lint.analysis.values.value import Evidence, Library
from fastnan_lint.catalogue import Code
from fastnan_lint.findings import Confidence


@dataclass(frozen=True)
class Operation:
    """An expression read as one numerical operation, whichever way it is spelled."""

    # torch's name without a trailing underscore: "log", "softmax", "acos", "clamp". Operators are "add",
    # "sub", "mul", "div", "pow", "neg", "eq" and "ne". `x ** 0.5` is "pow"; anomaly mode is "detect_anomaly".
    name: str
    # The receiver of a method comes first, then the positional arguments. Keywords stay on the call node.
    operands: tuple[cst.BaseExpression, ...]
    library: Library | None  # None where the source does not tell, as in `a / b` on two parameters
    in_place: bool = False  # `x.log_()` or `x /= y`


@dataclass(frozen=True)
class Hazard:
    """One finding, before it has a position."""

    code: Code
    confidence: Confidence
    # The faulty expression, or the `AugAssign` of `x /= y`. For a hand-written softplus, logsumexp, softmax
    # or sigmoid it is the outer log or division if that shares a statement with the exp, else the exp.
    node: cst.CSTNode
    statement: cst.CSTNode  # the enclosing small statement, or the `if`, `while`, `for` or `with` of a header
    module_index: int
    what: str  # what can go wrong
    advice: str  # what to do
    evidence: Evidence | None  # why; None for a value about which nothing is known
    names: Names
    operation_at: Callable[[cst.CSTNode], Operation | None]  # reads any expression of `statement`

    @property
    def operation(self) -> Operation | None:
        return self.operation_at(self.node)
