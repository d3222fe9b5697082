"""The syntax behind a frame: the expression that it is evaluating, and the test that made it raise."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def source_of(file: str) -> str:
    """Return the text of a file or a notebook cell; empty if it cannot be found."""
    return "".join(linecache.getlines(file))


@lru_cache(maxsize=16)
def parse(source: str) -> ast.Module | None:
    """Return the tree, which callers share and must not change, or None if this is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def around(tree: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the nodes that span a line, each before those inside it."""
    for child in ast.iter_child_nodes(tree):
        if getattr(child, "lineno", 0) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from around(child, line)


def bindings(function: ast.AST, name: str) -> list[ast.Assign]:
    """List the plain assignments to a name within a function, in order."""
    found = (
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Assign)
        and any(isinstance(target, ast.Name) and target.id == name for target in node.targets)
    )
    return sorted(found, key=lambda node: node.lineno)


def failed_test(file: str, line: int) -> list[ast.expr]:
    """Return the test of the `assert` or `if` that raised at a line, then what its flags were set to."""
    tree = parse(source_of(file))
    nodes = list(around(tree, line)) if tree else []
    scope = next((node for node in reversed(nodes) if isinstance(node, Function)), tree)
    inside = nodes[nodes.index(scope) :] if scope in nodes else nodes
    test = next((node.test for node in reversed(inside) if isinstance(node, ast.Assert | ast.If)), None)
    if test is None or scope is None:
        return []
    names = (node.id for node in ast.walk(test) if isinstance(node, ast.Name))
    latest = ([found for found in bindings(scope, name) if found.lineno < line][-1:] for name in names)
    return [test, *(assignment.value for found in latest for assignment in found)]
