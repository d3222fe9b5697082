"""Limits of size and nesting, checked before parsing: libcst's parser crashes on a deep enough tree."""

import re
from dataclasses import dataclass
from itertools import accumulate

from fastnan_lint.findings import SourceError
from fastnan_lint.sources.lexing import scan

MEGABYTE = 1_000_000
MAX_CODE_SIZE = 5 * MEGABYTE
MAX_NOTEBOOK_SIZE = 1000 * MEGABYTE
MAX_BRACKETS = 200  # Python's own limit
MAX_BLOCKS = 100  # Python's own limit
MAX_CHAIN = 5000

_DEEPENING = (*"+-*/%@&|^~.([{'\"", "<<", ">>", "and", "or", "not", "if", "await", "yield", "lambda")
_BRACKET = re.compile(r"[][(){}]")
_INDENT_OF_CODE = re.compile(r"(?:[ \t]*\f)*+([ \t]*+)(?![\r\n#]|\Z)(elif\b|else\b)?")


@dataclass(slots=True)
class _Group:
    """Bounds the depth of the tree for the text inside one pair of brackets."""

    operators: int = 0  # since the last comma
    trailers: int = 0  # attributes, calls and adjacent strings since the last operator
    clauses: int = 0  # lambdas, which nest across the commas of their parameters
    deepest_operand: int = 0
    deepest_item: int = 0

    def depth(self) -> int:
        return self.clauses + self.operators + max(self.trailers, self.deepest_operand)


def check_code_size(size: int) -> None:
    if size > MAX_CODE_SIZE:
        raise SourceError(f"too large: the limit is {MAX_CODE_SIZE // MEGABYTE} MB of code")


def check_nesting(text: str) -> None:
    """Raise `SourceError` if the syntax tree of `text` could be deeper than the limits."""
    if _is_plainly_shallow(text):
        return
    groups = [group := _Group()]
    blocks = [(0, 0)]  # the indent of each open block, and its `elif`s so far
    for kind, start, end in scan(text):
        if kind == "newline":
            groups = [group := _Group()]
            _enter_line(text, end, blocks)
            continue
        if kind == "separator":
            # A lambda's own commas come before its colon; any later comma ends it.
            in_parameters = group.clauses and text.rfind(":", 0, start) < text.rfind("lambda", 0, start)
            groups[-1] = group = _Group(
                clauses=group.clauses if in_parameters else 0,
                deepest_item=max(group.deepest_item, group.depth()),
            )
            continue
        if kind == "open":
            groups.append(group := _Group())
            if len(groups) > MAX_BRACKETS + 1:
                raise SourceError(f"nested too deeply: the limit is {MAX_BRACKETS} brackets", start)
        elif kind == "close" and len(groups) > 1:
            groups.pop()
            inner, group = max(group.deepest_item, group.depth()), groups[-1]
            group.trailers = max(group.trailers, inner) + 1
        elif kind == "operator":
            group.deepest_operand = max(group.deepest_operand, group.trailers)
            group.operators, group.trailers = group.operators + 1, 0
        elif kind == "keyword":
            group.clauses += 1
        elif kind in ("dot", "string"):
            group.trailers += 1
        if group.depth() > MAX_CHAIN:
            raise SourceError(f"nested too deeply: the limit is {MAX_CHAIN:,} chained operations", start)


def _is_plainly_shallow(text: str) -> bool:
    """Spare most files the scan: they hold too few operators, strings and comments included, to matter."""
    if sum(map(text.count, _DEEPENING)) > MAX_CHAIN or " " * (MAX_BLOCKS - 1) in text.replace("\t", " "):
        return False
    depths = accumulate(1 if bracket in "([{" else -1 for bracket in _BRACKET.findall(text))
    return max(depths, default=0) < MAX_BRACKETS // 2


def _enter_line(text: str, start: int, blocks: list[tuple[int, int]]) -> None:
    """Update `blocks` for the line at `start`. Each `elif` is one level deeper in the tree."""
    line = _INDENT_OF_CODE.match(text, start)
    if not line:
        return
    indent, elifs = len(line[1]), 0
    while blocks and blocks[-1][0] >= indent:
        _, elifs = blocks.pop()
    blocks.append((indent, elifs + (line[2] == "elif") if line[2] else 0))
    if len(blocks) > MAX_BLOCKS:
        raise SourceError(f"nested too deeply: the limit is {MAX_BLOCKS} levels of indentation", line.end(1))
    if line[2] and sum(count for _, count in blocks) > MAX_CHAIN:
        raise SourceError(f"nested too deeply: the limit is {MAX_CHAIN:,} chained elifs", line.end(1))
