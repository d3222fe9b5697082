"""A coarse scan of Python text, for the questions that come before parsing or that a tree answers badly.

`tokenize` will not do: it knows only the running Python's f-strings, stops at the first notebook
magic, and on Python 3.11 costs a good part of the parse itself. This scan never fails.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
    [ \t]*+(?:
      (?P<newline>\r\n?|\n)
    | (?P<open>[(\[{])
    | (?P<close>[)\]}])
    | (?P<separator>[,;])
    | (?P<string>(?i:[bfrtu]{0,2})(?:"{3}|'{3}|"|'))
    | (?P<number>\.?\d[\w.]*+(?:(?<=[eE])[-+]\d+)?)
    | (?P<dot>\.)
    | (?P<operator>\*\*|//|<<|>>|[-+*/%@&|^~]|(?:and|or|not|if|for|await|yield)\b)
    | (?P<keyword>(?:lambda|elif)\b)
    | (?P<name>\w+)
    | (?P<colon>:)
    | (?P<comment>\#[^\r\n]*)
    | (?P<other>\\\r\n|\\.|.|\Z)
    )""",
    re.VERBOSE | re.DOTALL,
)
_SILENT = frozenset({"number", "name", "colon", "other"})


class Token(NamedTuple):
    """`kind` is a group of `_TOKEN`, or "break" for a line end inside brackets."""

    kind: str
    start: int
    end: int


class _Field(NamedTuple):
    """An open replacement field of an f-string."""

    quote: str
    in_format_spec: bool


@cache
def _string_body(quote: str, interpolated: bool) -> re.Pattern[str]:
    """Match up to the closing quote, an f-string's next field, or the end of an unclosed string."""
    mark = quote[0]
    stops = mark + ("{" if interpolated else "") + ("\r\n" if len(quote) == 1 else "")
    parts = [rf"[^\\{stops}]++", r"\\(?:\r\n|[^{])?"]
    if interpolated:
        parts.append(r"\{\{")
    if len(quote) == 3:
        parts.append(f"{mark}(?!{mark}{mark})")
    return re.compile(f"(?:{'|'.join(parts)})*+")


_FORMAT_SPEC = re.compile(r"[^{}\r\n]*")


def scan(text: str, start: int = 0) -> Iterator[Token]:
    """Yield the brackets, operators, strings, comments and line ends of `text`, from `start` on."""
    brackets: list[_Field | None] = []
    fields = 0
    position = start
    while position < len(text):
        match = _TOKEN.match(text, position)
        assert match and match.lastgroup, "the last group matches anything"
        kind, position = match.lastgroup, match.end()
        if kind in _SILENT:
            if kind == "colon" and fields and (field := brackets[-1]):
                brackets[-1] = field._replace(in_format_spec=True)
                position = _skip(_FORMAT_SPEC, text, position)
            continue
        begin = match.start(kind)
        quote, interpolated = "", True
        if kind == "string":
            opening = match[kind].lower()
            quote, interpolated = opening.lstrip("bfrtu"), "f" in opening or "t" in opening
        elif kind == "open":
            brackets.append(None)
        elif kind == "close" and brackets:
            if field := brackets.pop():
                fields -= 1
                quote = field.quote
            elif fields and (field := brackets[-1]) and field.in_format_spec:
                position = _skip(_FORMAT_SPEC, text, position)
        elif fields and kind in ("newline", "comment"):
            continue  # still inside a string, as far as the reader of the line is concerned
        elif kind == "newline" and brackets:
            kind = "break"
        yield Token(kind, begin, position)
        if quote:
            position = _skip(_string_body(quote, interpolated), text, position)
            if text.startswith(quote, position):
                position += len(quote)
            elif text.startswith("{", position):
                brackets.append(_Field(quote, in_format_spec=False))
                fields += 1
                position += 1
                yield Token("open", position - 1, position)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def logical_line_end(text: str, start: int) -> int:
    """Return the offset of the line end that closes the statement, or header, beginning at `start`."""
    return next((token.start for token in scan(text, start) if token.kind == "newline"), len(text))
