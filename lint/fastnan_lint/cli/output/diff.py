"""Unified diffs: of a script's bytes, so that `git apply` takes them, and of a notebook's cells."""

import difflib
import re
from collections.abc import Iterator

from fastnan_lint.checking.checked_file import CheckedFile
from fastnan_lint.cli.output.escaping import printable, printable_patch


def unified_diff(before: CheckedFile, after: CheckedFile) -> str:
    """Bytes that are not UTF-8 come back as the surrogates of `surrogateescape`."""
    old_cells, new_cells = before.document.cells, after.document.cells
    if None in old_cells:
        old, new = (side.data.decode(errors="surrogateescape") for side in (before, after))
        label = printable(before.name) + "\t" * (" " in before.name)  # shows `patch` where the name ends
        return "".join(_diff(label, old, new))
    lines: list[str] = []
    for number, cell in old_cells.items():
        old, new = (
            source.original.encode(errors="backslashreplace").decode().removesuffix("\n") + "\n"
            for source in (cell, new_cells[number])
        )
        lines += _diff(printable(f"{before.name}:cell {number}"), old, new)
    return "".join(lines)


def _diff(label: str, old: str, new: str) -> Iterator[str]:
    old_lines, new_lines = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    for line in difflib.unified_diff(old_lines, new_lines, label, label):
        yield printable_patch(line) + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n")
