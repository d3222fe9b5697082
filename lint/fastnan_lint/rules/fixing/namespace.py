"""Spelling a library's function as the code at hand would, with a new import only as the last resort."""

from dataclasses import replace

import libcst as cst

from fastnan_lint.analysis.values.names import Names
from fastnan_lint.sources.edits import Edit
from fastnan_lint.sources.lexing import logical_line_end
from fastnan_lint.sources.lines import newline_of
from fastnan_lint.sources.parsed_cell import ParsedCell

# A module, the name that it usually goes by, and the import that binds that name; the narrowest first.
_USUAL_IMPORTS = (
    ("torch.nn.functional", "F", "import torch.nn.functional as F"),
    ("torch", "torch", "import torch"),
    ("numpy", "np", "import numpy as np"),
    ("numpy", "numpy", "import numpy"),
    ("scipy.special", "special", "from scipy import special"),
    ("math", "math", "import math"),
)
# Their values have methods named like torch's, but not all of torch's.
_RIVALS = frozenset({"jittor", "mindspore", "mlx", "mxnet", "oneflow", "paddle", "polars", "tinygrad"})


class Namespace:
    """Serves one fix, and remembers the import that it needs."""

    def __init__(self, names: Names, not_yet_imported: set[str], cell: ParsedCell) -> None:
        self._names, self._cell = names, cell
        usable = {name: target for name, target in names.imports.items() if name not in not_yet_imported}
        self._usable = replace(names, imports=usable)
        self.new_import: Edit | None = None
        self.lacks_a_name = False

    def uses(self, package: str) -> bool:
        return any(target.partition(".")[0] == package for target in self._names.imports.values())

    def has_rival_tensors(self) -> bool:
        return any(map(self.uses, _RIVALS))

    def existing(self, dotted: str) -> str | None:
        """Return how to write `dotted` without a new import, if that can be done."""
        return self._usable.spelling(dotted)

    def spell(self, dotted: str) -> str:
        if spelling := self.existing(dotted):
            return spelling
        for module, name, statement in _USUAL_IMPORTS:
            if dotted.startswith(f"{module}.") and self._is_free(name):
                edit = self._insertion(statement)
                self.lacks_a_name |= self.new_import not in (None, edit)
                self.new_import = edit
                return name + dotted.removeprefix(module)
        self.lacks_a_name = True
        return dotted

    def _is_free(self, name: str) -> bool:
        # A star import may have brought the name, so a use of it counts.
        is_used = self._cell.mentions(rf"(?m)^[^#\n]*(?<![\w.])(?<!from )(?<!import ){name}(?:\.\w|\()")
        return name not in self._names.bound and not is_used

    def _insertion(self, statement: str) -> Edit:
        """Put an import after the docstring and the imports at the top, or else before the first code."""
        cell, body = self._cell, self._cell.module.body
        newline = newline_of(cell.text)
        preamble = next((index for index, line in enumerate(body) if not _is_preamble(line, index)), 0)
        start = cell.span(body[max(preamble - 1, 0)]).start
        indent = cell.indent_at(start)  # a whole notebook cell may be indented
        if preamble:
            end = logical_line_end(cell.text, start)
            return Edit(end, end, newline + indent + statement)
        start = cell.line_start(start)
        return Edit(start, start, indent + statement + newline)


def _is_preamble(line: cst.BaseStatement, index: int) -> bool:
    match line:
        case cst.SimpleStatementLine(body=[cst.Expr(value=cst.SimpleString() | cst.ConcatenatedString())]):
            return index == 0
        case cst.SimpleStatementLine(body=statements):
            return all(isinstance(statement, cst.Import | cst.ImportFrom) for statement in statements)
    return False
