"""Short names for expressions in messages. They come from the tree, so formatting does not change them."""

from __future__ import annotations

import libcst as cst

from fastnan_lint.analysis.values.value import Step

_LONGEST = 60
_SYMBOLS: dict[type, str] = {
    cst.Add: "+",
    cst.Subtract: "-",
    cst.Multiply: "*",
    cst.Divide: "/",
    cst.Power: "**",
    cst.MatrixMultiply: "@",
}


def operand_text(step: Step, position: int = 0) -> str:
    """Return "`x.sum()`" for an operand, or "a value" if it is too long to quote."""
    if position < len(step.operand_nodes):
        for depth in (3, 2, 1):
            text = _sketch(step.operand_nodes[position], depth)
            if len(text) <= _LONGEST and text != "...":
                return f"`{text}`"
    return "a value"


def _sketch(node: cst.BaseExpression, depth: int) -> str:
    if isinstance(node, cst.Name | cst.Integer | cst.Float):
        return node.value
    if depth < 0:
        return "..."
    if isinstance(node, cst.Attribute):
        return f"{_grouped(node.value, depth)}.{node.attr.value}"
    if isinstance(node, cst.Subscript):
        return f"{_grouped(node.value, depth)}[...]"
    if isinstance(node, cst.Call):
        simple = len(node.args) == 1 and node.args[0].keyword is None and depth > 1
        inside = _sketch(node.args[0].value, depth - 1) if simple else "..." if node.args else ""
        return f"{_sketch(node.func, depth)}({inside})"
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        return f"-{_grouped(node.expression, depth)}"
    if isinstance(node, cst.BinaryOperation) and type(node.operator) in _SYMBOLS:
        return f"{_grouped(node.left, depth)} {_SYMBOLS[type(node.operator)]} {_grouped(node.right, depth)}"
    return "..."


def _grouped(node: cst.BaseExpression, depth: int) -> str:
    text = _sketch(node, depth - 1)
    return (
        f"({text})" if isinstance(node, cst.BinaryOperation | cst.UnaryOperation | cst.Comparison) else text
    )
