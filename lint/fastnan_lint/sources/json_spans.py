"""Finding and editing values in valid JSON text, so that its layout and its other values stay as they are."""

import json
import re
from collections.abc import Iterator, Sequence

from fastnan_lint.sources.edits import Edit

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[ \t\r\n,:]*")
# One decoded character: a surrogate pair, another escape, or itself.
_CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)


def _skip(text: str, position: int) -> int:
    match = _PUNCTUATION.match(text, position)
    return match.end() if match else position


def elements(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Yield the spans in the array at `start`. For an object, keys and values alternate."""
    position = _skip(text, start + 1)
    while text[position] not in "]}":
        end = _DECODER.raw_decode(text, position)[1]
        yield position, end
        position = _skip(text, end)


def member(text: str, start: int, key: str) -> int:
    """Return where the value of `key` starts in the object at `start`. As in `json`, the last one wins."""
    spans = list(elements(text, _skip(text, start)))
    pairs = zip(spans[::2], spans[1::2], strict=True)
    return {json.loads(text[slice(*name)]): value[0] for name, value in pairs}[key]


class StoredText:
    """A text that JSON holds as one string, or as an array of strings to be joined."""

    def __init__(self, text: str, start: int) -> None:
        self._text = text
        is_array = text[start] == "["
        spans = list(elements(text, start)) if is_array else [(start, _DECODER.raw_decode(text, start)[1])]
        self._offsets = [
            character.start()
            for begin, end in spans
            for character in _CHARACTER.finditer(text, begin + 1, end - 1)
        ]
        self._offsets.append(spans[-1][1] - 1)
        self._ascii_only = text[start : spans[-1][1]].isascii()
        # What closes one line's string and opens the next one's.
        self._line_break = ""
        if len(spans) > 1:
            self._line_break = text[spans[0][1] - 1 : spans[1][0] + 1]
        elif is_array:
            self._line_break = '",' + text[start + 1 : spans[0][0] + 1]

    def json_edits(self, edits: Sequence[Edit]) -> Iterator[Edit]:
        """Translate edits of the stored text into edits of the JSON."""
        for start, end, replacement in edits:
            lines = re.split("(?<=\n)", replacement)
            escaped = (json.dumps(line, ensure_ascii=self._ascii_only)[1:-1] for line in lines)
            yield Edit(self._offsets[start], self._offsets[end], self._line_break.join(escaped))
