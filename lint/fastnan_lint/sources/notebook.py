"""A Jupyter notebook: its Python cells, numbered as all cells are, from 1."""

import codecs
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fastnan_lint.findings import Place, Replacement, SourceError
from fastnan_lint.sources.document import CellEdits, CellNumber
from fastnan_lint.sources.edits import Edit, MaskedText, apply_edits
from fastnan_lint.sources.json_spans import StoredText, elements, member
from fastnan_lint.sources.limits import check_code_size
from fastnan_lint.sources.lines import Lines
from fastnan_lint.sources.magics import mask_magics
from fastnan_lint.sources.script import decode


class Notebook:
    def __init__(self, data: bytes) -> None:
        self._encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        self._text = decode(data, self._encoding)
        self._stored: dict[int, StoredText] = {}
        # Editors create a new notebook as an empty file.
        sources = _python_sources(_parse_json(self._text)) if self._text.strip() else {}
        check_code_size(sum(map(len, sources.values())))
        self.cells: dict[CellNumber, MaskedText] = {
            number: masked for number, source in sources.items() if (masked := mask_magics(source))
        }

    def edited(self, edits: CellEdits) -> bytes:
        in_json = [edit for cell, own in edits.items() for edit in self._source(cell).json_edits(own)]
        return apply_edits(self._text, in_json).encode(self._encoding, "backslashreplace")

    def in_json(self, cell: CellNumber, edits: Sequence[Replacement]) -> tuple[Replacement, ...]:
        lines = Lines(self.cells[cell].original)
        in_cell = [Edit(lines.offset(*start[1:]), lines.offset(*end[1:]), text) for start, end, text in edits]
        return tuple(
            Replacement(self._place(start), self._place(end), text)
            for start, end, text in self._source(cell).json_edits(in_cell)
        )

    def _place(self, offset: int) -> Place:
        return Place(None, *self._lines.position(offset))

    @cached_property
    def _lines(self) -> Lines:
        return Lines(self._text)

    @cached_property
    def _cell_starts(self) -> list[int]:
        return [start for start, _ in elements(self._text, member(self._text, 0, "cells"))]

    def _source(self, cell: CellNumber) -> StoredText:
        assert cell is not None, "every cell of a notebook has a number"
        if cell not in self._stored:
            start = member(self._text, self._cell_starts[cell - 1], "source")
            self._stored[cell] = StoredText(self._text, start)
        return self._stored[cell]


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if text.startswith("version https://git-lfs."):
            raise SourceError("a Git LFS pointer, not a notebook; run `git lfs pull`") from None
        if text.startswith("<<<<<<<", error.pos):
            raise SourceError(f"broken notebook JSON: a merge conflict on line {error.lineno}") from None
        raise SourceError(f"broken notebook JSON: {error.msg}: line {error.lineno}") from None
    except RecursionError:
        raise SourceError("broken notebook JSON: nested too deeply") from None
    except ValueError as error:
        raise SourceError(f"broken notebook JSON: {error}") from None


def _python_sources(notebook: Any) -> dict[int, str]:
    """Return the source of each Python cell, by number."""
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        if isinstance(notebook, dict) and "worksheets" in notebook:
            raise SourceError("a notebook in format 3; open and save it in Jupyter to convert it")
        raise SourceError('not a notebook: its JSON has no list of "cells"')
    languages = (
        _text_at(notebook, "metadata", "kernelspec", "language"),
        _text_at(notebook, "metadata", "language_info", "name"),
    )
    if not _is_python(next(filter(None, languages), "")):
        return {}
    sources = {}
    for number, cell in enumerate(notebook["cells"], 1):
        kind = _text_at(cell, "cell_type")
        if not kind:
            raise SourceError(f'broken notebook: cell {number} has no "cell_type"')
        if kind == "code" and _is_python(_text_at(cell, "metadata", "vscode", "languageId")):
            source = cell.get("source")
            lines = source if isinstance(source, list) else [source]
            if not all(isinstance(line, str) for line in lines):
                raise SourceError(f'broken notebook: the "source" of cell {number} is not text')
            sources[number] = "".join(lines)
    return sources


def _is_python(language: str) -> bool:
    return not language or "python" in language.lower()


def _text_at(value: Any, *keys: str) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""
