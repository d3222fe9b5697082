"""Code without the choices that a formatter makes."""

import ast
import warnings
from contextlib import suppress
from functools import lru_cache


@lru_cache(maxsize=4096)
def canonical_code(code: str) -> str | None:
    """Respell an expression or a simple statement. None: it is newer than the running Python, or too deep."""
    for text in (f"({code}\n)", code):
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant):
                    node.kind = None  # the `u` of `u"text"`
            return ast.unparse(tree)
    return None
