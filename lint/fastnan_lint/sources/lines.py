"""Offsets to lines and columns, and back."""

import re
from bisect import bisect_right

# Not `str.splitlines`, which also breaks at form feeds and other characters that Python code may hold.
LINE_END = re.compile(r"\r\n?|\n")


class Lines:
    """The lines of a text. Lines and columns count from 1."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._starts = [0, *(match.end() for match in LINE_END.finditer(text))]

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._starts, offset)
        return line, offset - self._starts[line - 1] + 1

    def offset(self, line: int, column: int) -> int:
        """Return the offset of a position, or of the text's end if the position is past it."""
        if line > len(self._starts):
            return len(self._text)
        return min(self._starts[max(line, 1) - 1] + max(column, 1) - 1, len(self._text))

    def text(self, line: int) -> str:
        return self._text[self.offset(line, 1) : self.offset(line + 1, 1)].rstrip("\r\n")


def newline_of(text: str) -> str:
    """Return the line end that `text` uses first."""
    match = LINE_END.search(text)
    return match[0] if match else "\n"
