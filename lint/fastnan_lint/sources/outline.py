"""The top-level names of an imported file. Each definition is parsed only when it is asked for.

Python's own parser finds them, because it is many times faster than libcst's.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import libcst as cst

from fastnan_lint.findings import SourceError
from fastnan_lint.sources.limits import check_nesting

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Home(Protocol):
    """Where a file lies, which decides what its imports mean."""

    @property
    def names(self) -> tuple[str, str]:
        """The file's name without its extension, and its folder's."""

    def find(self, module: str) -> Outline | None:
        """Return the module of the project that a name such as `a.b` or `..c` stands for."""


class Outline:
    """A file that cannot be read has no names: its own check, if it gets one, says why."""

    def __init__(self, home: Home, read: Callable[[], str], *, is_package: bool) -> None:
        self.home, self.is_package = home, is_package
        self._read = read
        self._trees: dict[ast.stmt, cst.BaseStatement | None] = {}

    @cached_property
    def _bindings(self) -> dict[str, list[ast.stmt]]:
        found: dict[str, list[ast.stmt]] = {}
        try:
            text = self._read()
            check_nesting(text)
            with warnings.catch_warnings(action="ignore"):  # about the user's escapes and literals
                body = ast.parse(text).body
        except (SourceError, SyntaxError, ValueError, RecursionError, MemoryError):
            return found
        for name, statement in _bound_in(body):
            found.setdefault(name, []).append(statement)
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._bindings

    @property
    def star_imports(self) -> list[str]:
        """The modules of its `from module import *`, the last one first."""
        imports = (node for node in reversed(self._bindings.get("*", ())) if isinstance(node, ast.ImportFrom))
        return ["." * node.level + (node.module or "") for node in imports]

    def definition(self, name: str) -> cst.BaseStatement | None:
        """Return the statement that binds `name`, unless it takes a run to tell which one does."""
        statements = self._bindings[name]
        first, last = statements[0], statements[-1]
        if isinstance(first, ast.Import | ast.ImportFrom) and first.col_offset:
            last = first  # the others are its fallbacks
        elif len(statements) > 1 and last.col_offset:
            return None
        if last not in self._trees:
            self._trees[last] = _parsed(last)
        return self._trees[last]


def _bound_in(body: Sequence[ast.AST]) -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        if isinstance(node, _DEFINITIONS):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (((alias.asname or alias.name).partition(".")[0], node) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
                yield from ((part.id, node) for part in parts if isinstance(part, ast.Name))
        elif not (isinstance(node, ast.If) and "__name__" in ast.dump(node.test)):
            for block in ("body", "handlers", "orelse", "finalbody"):
                yield from _bound_in(getattr(node, block, ()))


def _parsed(statement: ast.stmt) -> cst.BaseStatement | None:
    try:
        return cst.parse_statement(ast.unparse(statement))
    except (cst.ParserSyntaxError, cst.CSTValidationError, cst.CSTLogicError, ValueError):
        return None
