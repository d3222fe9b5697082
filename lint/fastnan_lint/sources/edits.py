"""Splicing text. Fixes never print a syntax tree, because that would change bytes outside the fix."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple


class Edit(NamedTuple):
    """Replace `text[start:end]`."""

    start: int
    end: int
    replacement: str


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Return `text` after edits that do not overlap."""
    pieces, done = [], 0
    for start, end, replacement in sorted(edits):
        pieces += [text[done:start], replacement]
        done = end
    return "".join([*pieces, text[done:]])


class MaskedText:
    """A text with the parts that a parser cannot read replaced, and the way back to the original."""

    def __init__(self, original: str, masks: Iterable[Edit] = ()) -> None:
        self.original = original
        self.masks = sorted(masks)
        self.text = apply_edits(original, self.masks)
        self._ends: list[int] = []  # where each mask ends in `text`
        growth = 0
        for start, end, replacement in self.masks:
            growth += len(replacement) - (end - start)
            self._ends.append(end + growth)

    def original_offset(self, offset: int) -> int:
        """Return where the character at `offset` came from."""
        last = bisect_right(self._ends, offset) - 1
        return offset if last < 0 else self.masks[last].end + offset - self._ends[last]

    def original_end(self, end: int) -> int:
        """Return where the text that stops at `end` stops in the original, before any mask that follows."""
        return self.original_offset(end - 1) + 1 if end else 0
