"""A hazard in words. Code is quoted from its tree, so formatting does not change a message."""

from __future__ import annotations

import libcst as cst

from fastnan_lint.analysis.hazard import Hazard
from fastnan_lint.sources.canonical import canonical_code

_LONGEST = 120
_PRINTER = cst.Module([])


def what_goes_wrong(hazard: Hazard) -> str:
    operand = "a value" if hazard.operand is None else _quoted(hazard.operand)
    call = hazard.step.call
    inside = f"in {_quoted(call.node.func)}, " if call and isinstance(call.node, cst.Call) else ""
    return inside + hazard.what.replace("{operand}", operand)


def _quoted(node: cst.BaseExpression) -> str:
    code = _PRINTER.code_for_node(node)
    code = canonical_code(code) or " ".join(code.split())
    return f"`{code}`" if len(code) <= _LONGEST else f"`{code[: _LONGEST - 4]} ...`"
