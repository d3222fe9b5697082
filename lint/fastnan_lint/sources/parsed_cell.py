"""A parsed script or cell, with the way from its nodes to the text that the user wrote."""

import re
from collections.abc import Iterable
from functools import cached_property

import libcst as cst

from fastnan_lint.findings import Place
from fastnan_lint.sources.document import CellNumber
from fastnan_lint.sources.edits import Edit, MaskedText
from fastnan_lint.sources.lines import Lines
from fastnan_lint.sources.parsing import parse
from fastnan_lint.sources.positions import Positions, Span
from fastnan_lint.sources.suppression import Suppressions


class ParsedCell:
    def __init__(self, number: CellNumber, source: MaskedText, left_out: Iterable[Edit] = ()) -> None:
        self.number = number
        self.text = source.original
        self._trimmed = MaskedText(source.text, left_out)
        self.module, self._readable = parse(self._trimmed.text)
        self.suppressions = Suppressions(source, is_script=number is None)
        self._source = source
        self._mentions: dict[str, bool] = {}
        self._positions = Positions(self.module, self._readable.text)

    @cached_property
    def lines(self) -> Lines:
        return Lines(self.text)

    def mentions(self, pattern: str) -> bool:
        """Search the text, once for each pattern however many findings ask."""
        if pattern not in self._mentions:
            self._mentions[pattern] = re.search(pattern, self.text) is not None
        return self._mentions[pattern]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._positions.parent(node)

    def span(self, node: cst.CSTNode, *, parentheses: bool = False) -> Span:
        """Return where `node` is in `text`, by default without the parentheses around it."""
        start, end = self._positions.span(node, parentheses=parentheses)
        for layer in (self._readable, self._trimmed, self._source):
            start, end = layer.original_offset(start), layer.original_end(end)
        return Span(start, max(start, end))

    def code(self, node: cst.CSTNode, *, parentheses: bool = False) -> str:
        return self.text[slice(*self.span(node, parentheses=parentheses))]

    def line_start(self, offset: int) -> int:
        return offset - self.place(offset).column + 1

    def indent_at(self, offset: int) -> str:
        """Return the indent of the line that holds `offset`."""
        line = self.text[self.line_start(offset) : offset]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def place(self, offset: int) -> Place:
        return Place(self.number, *self.lines.position(offset))
