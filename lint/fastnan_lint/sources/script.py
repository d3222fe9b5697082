"""A Python file, decoded as Python decodes it."""

import codecs
import re
from collections.abc import Sequence

from fastnan_lint.findings import Replacement, SourceError
from fastnan_lint.sources.document import CellEdits, CellNumber
from fastnan_lint.sources.edits import MaskedText, apply_edits
from fastnan_lint.sources.limits import check_code_size

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_FIRST_LINES = re.compile(rb"(?:[^\r\n]*(?:\r\n?|\n)?){2}")


def decode(data: bytes, encoding: str, remedy: str = "save it as UTF-8") -> str:
    """Decode a text file, or raise a `SourceError` that says what it is instead."""
    if data.startswith(_WIDE_MARKS):
        raise SourceError("saved as UTF-16 or UTF-32; save it as UTF-8")
    if b"\0" in data:
        raise SourceError("a binary file: it holds null bytes")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise SourceError(f"not valid {error.encoding}: byte {byte:#x} on line {line}; {remedy}") from None
    except (LookupError, UnicodeError):
        raise SourceError(f"{encoding} is not a text encoding") from None


def _declared_encoding(data: bytes) -> str:
    head = _FIRST_LINES.match(data)
    if not head or b"coding" not in head[0]:
        return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
    import tokenize

    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    # The declaration is ASCII, but its lines may hold text in the encoding that it declares.
    ascii_head = mark + head[0].removeprefix(mark).decode("ascii", "ignore").encode()
    try:
        return tokenize.detect_encoding(iter(ascii_head.splitlines(keepends=True)).__next__)[0]
    except SyntaxError as error:
        raise SourceError(f"bad encoding declaration: {error.msg}") from None
    except (LookupError, UnicodeError):  # Python 3.14 also tries the codec. `decode` will say what is wrong
        return str(re.findall(r"coding[:=][ \t]*([-\w.]+)", ascii_head.decode())[0])


class Script:
    def __init__(self, data: bytes) -> None:
        check_code_size(len(data))
        self._data = data
        self._encoding = _declared_encoding(data)
        self._text = decode(data, self._encoding, "save it as UTF-8 or declare its encoding")
        self.cells: dict[CellNumber, MaskedText] = {None: MaskedText(self._text)}

    def edited(self, edits: CellEdits) -> bytes:
        if self._text.encode(self._encoding) != self._data:
            raise SourceError(f"not rewritten: {self._encoding} would not give the other bytes back")
        return apply_edits(self._text, edits[None]).encode(self._encoding)

    def in_json(self, cell: CellNumber, edits: Sequence[Replacement]) -> None:
        return None
