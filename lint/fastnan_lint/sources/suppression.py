"""Reading and writing the comments that silence findings."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fastnan_lint.catalogue import Code
from fastnan_lint.sources.edits import Edit, MaskedText
from fastnan_lint.sources.lexing import scan

_IGNORE = re.compile(
    r"#\s*fastnan\s*:\s*ignore(?P<file>-file)?(?:\s*\[(?P<codes>[^\]#]*)\]|(?![\w-]|\s*\[))", re.IGNORECASE
)
_NOQA = re.compile(r"#\s*noqa(?:\s*:\s*(?P<codes>(?:[a-z]+\d+[\s,]*)*)|(?![\w-]))", re.IGNORECASE)
_EVERY_CODE = frozenset(map(str, Code))


def _named_codes(directive: re.Match[str]) -> frozenset[str]:
    listed = directive["codes"]
    return _EVERY_CODE if listed is None else frozenset(re.findall(r"\w+", listed.upper()))


@dataclass
class _Statement:
    """A logical line: a simple statement or a compound one's header. Offsets are in the original text."""

    line_ends: list[int] = field(default_factory=list)  # those that a comment may precede
    ignored: set[str] = field(default_factory=set)
    list_end: int | None = None  # just after the last code of an existing `ignore[...]`


class Suppressions:
    """The suppression comments of a script or of one cell."""

    def __init__(self, source: MaskedText) -> None:
        self._source = source
        self._ignored_in_file: set[str] = set()

    def ignored_in_file(self) -> set[str]:
        return self._ignored_in_file if self.has_directives and self._statements else set()

    def silences(self, code: Code, offset: int) -> bool:
        return self.has_directives and code in self._statement_at(offset).ignored

    def edits_to_silence(self, findings: Iterable[tuple[Code, int]]) -> Iterator[Edit]:
        """Yield one new or longer comment for each statement that holds some of the findings."""
        by_statement: dict[int, list[tuple[Code, int]]] = defaultdict(list)
        for code, offset in findings:
            by_statement[bisect_left(self._statement_ends, offset)].append((code, offset))
        for index, group in by_statement.items():
            statement = self._statements[index]
            codes = ", ".join(sorted({code for code, _ in group}))
            if statement.list_end is not None:
                yield Edit(statement.list_end, statement.list_end, f", {codes}")
            else:
                end = statement.line_ends[bisect_left(statement.line_ends, min(at for _, at in group))]
                yield Edit(end, end, f"  # fastnan: ignore[{codes}]")

    @cached_property
    def has_directives(self) -> bool:
        return bool(_IGNORE.search(self._source.text) or _NOQA.search(self._source.text))

    def _statement_at(self, offset: int) -> _Statement:
        return self._statements[bisect_left(self._statement_ends, offset)]

    @cached_property
    def _statement_ends(self) -> list[int]:
        return [statement.line_ends[-1] for statement in self._statements]

    @cached_property
    def _statements(self) -> list[_Statement]:
        source, statements = self._source, [_Statement()]
        for kind, start, end in scan(source.text):
            if kind == "comment":
                self._read_comment(source.text[start:end], source.original_offset(start), statements[-1])
            elif kind in ("newline", "break"):
                statements[-1].line_ends.append(source.original_offset(start))
                if kind == "newline":
                    statements.append(_Statement())
        statements[-1].line_ends.append(len(source.original))
        return statements

    def _read_comment(self, comment: str, offset: int, statement: _Statement) -> None:
        for directive in _NOQA.finditer(comment):
            statement.ignored |= _named_codes(directive)
        for directive in _IGNORE.finditer(comment):
            if directive["file"]:
                self._ignored_in_file |= _named_codes(directive)
                continue
            statement.ignored |= _named_codes(directive)
            if listed := (directive["codes"] or "").rstrip(", \t"):
                statement.list_end = offset + directive.start("codes") + len(listed)
