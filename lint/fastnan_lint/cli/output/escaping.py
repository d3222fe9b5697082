"""Keeping paths and source text inert, on terminals and in the logs of CI runners."""

import re
import unicodedata

# Controls, line separators, and the marks that reorder text on screen.
_ACTIVE = r"\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_ACTIVE_OR_UNDECODED = re.compile(rf"[{_ACTIVE}\ud800-\udfff]")
_ACTIVE_IN_A_PATCH = re.compile(rf"(?!\r\n|[\n\f])[{_ACTIVE}]")
# GitHub obeys `::name` at the start of a line and `##[name]` anywhere; Azure obeys `##vso[name]`.
_LEADING_COMMAND = re.compile(r"(?m)^([^\S\n]*):(?=:[\w-]+(?: .*)?::)")
_INLINE_COMMAND = re.compile(r"(?<=#)#(?=(?:vso)?\[)")


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def printable(text: str) -> str:
    """Return `text` as part of one line, with whatever could act as a command spelled as an escape."""
    text = _INLINE_COMMAND.sub(r"\\x23", _ACTIVE_OR_UNDECODED.sub(_escaped, text))
    return text.replace(":", r"\x3a", 1) if text.lstrip().startswith("::") else text


def printable_patch(text: str) -> str:
    """Like `printable`, but keep what a patch needs: line ends, and bytes that are not UTF-8."""
    text = _INLINE_COMMAND.sub(r"\\x23", _ACTIVE_IN_A_PATCH.sub(_escaped, text))
    return _LEADING_COMMAND.sub(r"\1\\x3a", text)


def inert_json(value: object) -> str:
    """Return JSON in plain ASCII that decodes to exactly `value`."""
    import json

    return _INLINE_COMMAND.sub(r"\\u0023", json.dumps(value, indent=2))


def display_width(text: str) -> int:
    """Return the number of terminal columns that printable `text` takes."""
    return sum(
        0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
    )
