"""Leaving out the functions that no finding can depend on, which saves parsing and running them."""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastnan_lint.checking.screening import code_of, has_a_sign
from fastnan_lint.sources.edits import Edit
from fastnan_lint.sources.lines import Lines
from fastnan_lint.sources.outline import bound_in

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_WORD = re.compile(r"\w+")
_HEADER = re.compile(r"[ \t]*(?=@|(?:async|def|class)\b)")
_STORES = re.compile(r"\bself\.[\w.]+(?:\[.*\])? *(?:,|:[^=\n]*=|[-+*/]?=[^=])|register_")
_WRITES_IN_PLACE = re.compile(r"(?<!_)_\(|\.data\b|parameters\(|\binit\.")


class _Unit(NamedTuple):
    """A statement of the module, or of one of its classes. A class itself is only its header."""

    node: ast.stmt
    start: int
    end: int
    code: str
    words: set[str]
    binds: set[str]
    owner: int | None  # the index of its class


def idle_definitions(text: str) -> list[Edit]:
    """Return masks for the functions, methods and classes that are not risky, nor use or serve what is."""
    units: list[_Unit] = []
    try:
        with warnings.catch_warnings(action="ignore"):  # about the user's escapes and literals
            _collect(ast.parse(text).body, text, Lines(text), units, None)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # libcst may still know the syntax
        return []
    kept = _needed(units)
    masks = []
    for index, unit in enumerate(units):
        is_outermost = unit.owner is None or unit.owner in kept
        is_definition = isinstance(unit.node, (*_FUNCTIONS, ast.ClassDef))
        if (
            index not in kept
            and is_outermost
            and is_definition
            and (header := _HEADER.match(text, unit.start))
        ):
            masks.append(Edit(header.end(), unit.end, "pass"))
    return masks


def _collect(body: list[ast.stmt], text: str, lines: Lines, units: list[_Unit], owner: int | None) -> None:
    for node in body:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        last = node.end_lineno or first
        start, end = lines.offset(first, 1), lines.offset(last, 1) + len(lines.text(last))
        members = (
            node.body
            if isinstance(node, ast.ClassDef) and owner is None and node.body[0].lineno > node.lineno
            else []
        )
        code = code_of(text[start : lines.offset(members[0].lineno, 1) if members else end])
        binds = {name for name, _ in bound_in([node])}
        units.append(_Unit(node, start, end, code, set(_WORD.findall(code)), binds, owner))
        _collect(members, text, lines, units, len(units) - 1)


def _needed(units: list[_Unit]) -> set[int]:
    users, definers, members = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, unit in enumerate(units):
        members[unit.owner].append(index)
        for name in unit.binds:
            definers[name].append(index)
        for word in unit.words:
            users[word].append(index)
    risky = {index for index, unit in enumerate(units) if _is_number(unit.node) or has_a_sign(unit.code)}

    def callers(index: int) -> Iterator[int]:
        """They show what a risky function gets, or are risky through a constant or an alias."""
        unit = units[index]
        for name in unit.binds:
            if index in risky or name.startswith("_") or not isinstance(unit.node, _FUNCTIONS):
                yield from () if name.startswith("__") else users.pop(name, ())

    def helpers(index: int) -> Iterator[int]:
        unit = units[index]
        for word in unit.words:
            yield from () if word.startswith("__") else definers.pop(word, ())
        if unit.owner is not None:
            yield unit.owner
        yield from (member for member in members.pop(index, ()) if _shapes_an_instance(units[member]))

    # Code that writes in place may be what initialises a parameter.
    has_parameters = "Parameter" in users
    writers = {
        index for index, unit in enumerate(units) if has_parameters and _WRITES_IN_PLACE.search(unit.code)
    }
    # An import in any function tells which library the file uses.
    importers = {index for index in users.get("import", ()) if "torch" in units[index].words}
    return _closure(_closure(risky, callers) | writers | importers, helpers)


def _closure(start: set[int], neighbours: Callable[[int], Iterator[int]]) -> set[int]:
    found, queue = set(start), list(start)
    for index in queue:
        new = set(neighbours(index)) - found
        found |= new
        queue += new
    return found


def _shapes_an_instance(member: _Unit) -> bool:
    """Tell a member that counts though nothing names it: it sets attributes, or runs when one is called."""
    if not isinstance(member.node, _FUNCTIONS) or member.node.name in ("__init__", "__call__", "forward"):
        return True
    return bool(_STORES.search(member.code) or _WRITES_IN_PLACE.search(member.code))


def _is_number(node: ast.stmt) -> bool:
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None
    value = value.operand if isinstance(value, ast.UnaryOp) else value
    return isinstance(value, ast.Constant) and isinstance(value.value, float)
