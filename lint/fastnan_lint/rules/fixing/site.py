"""The place of a hazard: reading its expressions strictly, and writing their replacements."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import libcst as cst

from fastnan_lint.analysis.hazard import Hazard
from fastnan_lint.analysis.interpreter.access import CUSTOMARY
from fastnan_lint.findings import Safety
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.namespace import Namespace
from fastnan_lint.sources.edits import Edit
from fastnan_lint.sources.lexing import logical_line_end, scan
from fastnan_lint.sources.lines import newline_of
from fastnan_lint.sources.parsed_cell import ParsedCell

_PRIMARIES = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)
_NEED_PARENTHESES = (cst.Tuple, cst.Yield, cst.GeneratorExp, cst.NamedExpr)


@dataclass(frozen=True)
class Applied:
    """A call of a library's function, or of a method, on one value."""

    call: cst.Call
    name: str
    module: str | None  # such as "torch.nn.functional"; None for a method
    operand: cst.BaseExpression
    options: tuple[cst.Arg, ...]  # the other arguments

    @property
    def library(self) -> str:
        """Arrays and floats have no methods such as `.exp()`, so a method means torch."""
        package = (self.module or "torch").partition(".")[0]
        return "numpy" if package == "scipy" else package


class Site:
    def __init__(self, hazard: Hazard, cell: ParsedCell, not_yet_imported: set[str]) -> None:
        self.hazard, self.cell, self.node, self.step = hazard, cell, hazard.node, hazard.step
        names = self.step.context.scope.names
        # A star import from the user's own module may have brought `torch`. If the code uses it, it is there.
        used = {
            name
            for name in re.findall(r"(?<![\w.])(\w+)\s*\.", cell.code(hazard.node))
            if name not in names.bound
        }
        assumed = {name: module for name, module in CUSTOMARY.items() if name in used}
        self.names = replace(names, imports={**assumed, **names.imports})
        self.namespace = Namespace(self.names, not_yet_imported, cell)

    def applied(self, node: cst.CSTNode, *names: str) -> Applied | None:
        """Read `node` as a call of one of `names`, spelled out at this very place and not in-place."""
        if not isinstance(node, cst.Call) or any(argument.star for argument in node.args):
            return None
        if dotted := self.names.resolve(node):
            module, _, name = dotted.rpartition(".")
            known = module.partition(".")[0] in ("torch", "numpy", "math") or module == "scipy.special"
            if known and name in names and node.args and _is_first_operand(node.args[0]):
                return Applied(node, name, module, node.args[0].value, tuple(node.args[1:]))
        elif isinstance(node.func, cst.Attribute) and node.func.attr.value in names:
            receiver = node.func.value
            is_own_method = isinstance(receiver, cst.Name) and receiver.value in ("self", "cls")
            if not is_own_method and not self.namespace.has_rival_tensors():
                return Applied(node, node.func.attr.value, None, receiver, tuple(node.args))
        return None

    def unary(self, node: cst.CSTNode, *names: str) -> Applied | None:
        """Like `applied`, for a call with no other argument: `out=` or a base would change its meaning."""
        applied = self.applied(node, *names)
        return applied if applied and not applied.options else None

    def code(self, node: cst.CSTNode) -> str:
        return self.cell.code(node, parentheses=True)

    def argument(self, node: cst.BaseExpression) -> str:
        """Return the code of `node`, fit to stand in a call."""
        return self.cell.code(node, parentheses=isinstance(node, _NEED_PARENTHESES))

    def primary(self, node: cst.BaseExpression) -> str:
        """Return the code of `node`, fit to stand before a dot or beside any operator."""
        return self.code(node) if node.lpar or isinstance(node, _PRIMARIES) else f"({self.code(node)})"

    def negated(self, node: cst.BaseExpression) -> str:
        """Return the code of `-node`, fit to stand in a call."""
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
            return self.argument(node.expression)
        first = node
        while factors := operands(first, cst.Multiply, cst.Divide):
            first = factors[0]
            if first.lpar:
                break
            if isinstance(first, cst.UnaryOperation) and isinstance(first.operator, cst.Minus):
                return self.argument(node)[1:].lstrip(" ")
        return f"-{self.primary(node)}"

    def replace(self, node: cst.CSTNode, code: str, safety: Safety, remedy: str) -> Fix | None:
        """Return the fix that puts `code` in the place of `node`, inside the parentheses around that."""
        start, end = self.cell.span(node)
        if homeless := list((Counter(_comments(self.cell.code(node))) - Counter(_comments(code))).elements()):
            newline, indent = newline_of(self.cell.text), self.cell.indent_at(start)
            code = (
                f"{newline}{indent}    ".join(["(  " + homeless[0], *homeless[1:], code])
                + f"{newline}{indent})"
            )
        elif logical_line_end(code, 0) < len(code):  # its line breaks have lost their brackets
            code = f"({code})"
        return self.fix(safety, remedy, Edit(start, end, code))

    def fix(self, safety: Safety, remedy: str, *edits: Edit) -> Fix | None:
        """Return the fix, unless it would lose or repeat a comment, or needs a name that cannot be had."""
        text = self.cell.text
        before = Counter(comment for edit in edits for comment in _comments(text[edit.start : edit.end]))
        after = Counter(comment for edit in edits for comment in _comments(edit.replacement))
        if before != after or self.namespace.lacks_a_name:
            return None
        return Fix(
            safety, remedy, tuple(_kept_apart(edit, text) for edit in edits), self.namespace.new_import
        )


def _is_first_operand(argument: cst.Arg) -> bool:
    return argument.keyword is None or argument.keyword.value == "input"


def _comments(code: str) -> list[str]:
    return [code[start:end] for kind, start, end in scan(code) if kind == "comment"]


def _kept_apart(edit: Edit, text: str) -> Edit:
    """Keep the new code from running into a keyword, as it would in `return(x).exp()`."""
    code = edit.replacement
    if code[:1].isalnum() and text[edit.start - 1 : edit.start].isalnum():
        code = f" {code}"
    return edit._replace(replacement=code)


def operands(
    node: cst.CSTNode, *operators: type[cst.BaseBinaryOp]
) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, operators):
        return node.left, node.right
    return None


def number(node: cst.CSTNode) -> float | None:
    """Return the value of a numeric literal, with its sign."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        value = number(node.expression)
        return None if value is None else -value
    return node.evaluated_value if isinstance(node, cst.Integer | cst.Float) else None


def has_no_effect(node: cst.CSTNode) -> bool:
    """Tell whether evaluating `node` once more or once less is sure to make no difference."""
    effects = (cst.Call, cst.NamedExpr, cst.Await, cst.Yield)
    return not isinstance(node, effects) and all(map(has_no_effect, node.children))
