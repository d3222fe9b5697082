"""Reading and writing the comments that silence findings."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fastnan_lint.catalogue import Code
from fastnan_lint.sources.edits import Edit, MaskedText
from fastnan_lint.sources.lexing import scan
from fastnan_lint.sources.lines import Lines

_IGNORE = re.compile(
    r"#\s*fastnan\s*:\s*ignore(?:-(?P<reach>file|cell))?(?:\s*\[(?P<codes>[^\]#]*)\]|(?![\w-]|\s*\[))",
    re.IGNORECASE,
)
_NOQA = re.compile(r"#\s*noqa(?:\s*:\s*(?P<codes>(?:[a-z]+\d+[\s,]*)*)|(?![\w-]))", re.IGNORECASE)
_OUR_NOQA = re.compile(r"noqa[^\r\n]*nan\d", re.IGNORECASE)
# How editors, jupytext and nbdev start a cell in a script.
_CELL_MARK = re.compile(r"# ?%%(?!\w)")


@dataclass(eq=False)
class Directive:
    """One suppression in a comment."""

    start: int
    end: int
    reach: str  # "statement", "cell" or "file"
    codes: tuple[str, ...] | None  # None for all. Of a `noqa`, only those that are meant for this linter
    is_shared: bool  # a `noqa`, which may be there for another tool too
    used: set[str] = field(default_factory=set)  # the codes of the findings that it has silenced

    def silences(self, code: str) -> bool:
        applies = self.codes is None or code in self.codes
        if applies:
            self.used.add(code)
        return applies


def silenced_by(directives: Iterable[Directive], code: str) -> bool:
    """Ask all of them, so that each notes its use."""
    return sum(directive.silences(code) for directive in directives) > 0


@dataclass
class _Statement:
    """A logical line: a simple statement or a compound one's header. Offsets are in the original text."""

    line_ends: list[int] = field(default_factory=list)  # those that a comment may precede
    directives: list[Directive] = field(default_factory=list)
    list_end: int | None = None  # just after the last code of an existing `ignore[...]`


class _Comments(NamedTuple):
    directives: list[Directive]
    statements: list[_Statement]
    cell_marks: list[int]


class Suppressions:
    """The suppression comments of a script or of one cell."""

    def __init__(self, source: MaskedText, *, is_script: bool) -> None:
        self._source = source
        self._is_script = is_script

    @cached_property
    def lines(self) -> Lines:
        return Lines(self._source.original)

    @cached_property
    def has_directives(self) -> bool:
        return bool(_IGNORE.search(self._source.text) or _NOQA.search(self._source.text))

    def own_directives(self) -> list[Directive]:
        """Return those that are addressed to this linter."""
        if not _IGNORE.search(self._source.text) and not _OUR_NOQA.search(self._source.text):
            return []
        return [
            directive for directive in self._comments.directives if directive.codes or not directive.is_shared
        ]

    def file_directives(self) -> list[Directive]:
        return [directive for directive in self.own_directives() if directive.reach == "file"]

    def silences(self, code: Code, offset: int) -> bool:
        """Return whether a comment on the statement or in the cell at `offset` silences the code."""
        statement = self._comments.statements[bisect_left(self._statement_ends, offset)]
        in_cell = self._cell_directives.get(bisect_right(self._comments.cell_marks, offset), [])
        return silenced_by([*statement.directives, *in_cell], code)

    def silences_file(self) -> bool:
        """Return whether the errors of other cells are silenced from here, as by a bare `ignore-file`."""
        return silenced_by(self.file_directives(), "error")

    def silences_errors(self) -> bool:
        """Return whether all of the text is silenced. It does not parse, so the scan is not trusted."""
        is_one_cell = not self._comments.cell_marks
        return any(
            match["codes"] is None and (reach == "file" or (reach == "cell" and is_one_cell))
            for match in _IGNORE.finditer(self._source.original)
            if (reach := _reach(match))
        )

    def edits_to_silence(self, findings: Iterable[tuple[Code, int]]) -> Iterator[Edit]:
        """Yield one new or longer comment for each statement that holds some of the findings."""
        by_statement: dict[int, list[tuple[Code, int]]] = defaultdict(list)
        for code, offset in findings:
            by_statement[bisect_left(self._statement_ends, offset)].append((code, offset))
        for index, group in by_statement.items():
            statement = self._comments.statements[index]
            codes = ", ".join(sorted({code for code, _ in group}))
            if statement.list_end is not None:
                yield Edit(statement.list_end, statement.list_end, f", {codes}")
            else:
                end = statement.line_ends[bisect_left(statement.line_ends, min(at for _, at in group))]
                yield Edit(end, end, f"  # fastnan: ignore[{codes}]")

    @cached_property
    def _statement_ends(self) -> list[int]:
        return [statement.line_ends[-1] for statement in self._comments.statements]

    @cached_property
    def _cell_directives(self) -> dict[int, list[Directive]]:
        """By the number of marks before them."""
        by_cell = defaultdict(list)
        for directive in self._comments.directives:
            if directive.reach == "cell":
                by_cell[bisect_right(self._comments.cell_marks, directive.start)].append(directive)
        return by_cell

    @cached_property
    def _comments(self) -> _Comments:
        source, comments = self._source, _Comments([], [_Statement()], [])
        for kind, start, end in scan(source.text):
            statement = comments.statements[-1]
            if kind == "comment":
                comment, offset = source.text[start:end], source.original_offset(start)
                comments.directives.extend(_read_comment(comment, offset, statement))
                if self._is_script and _CELL_MARK.match(comment):
                    comments.cell_marks.append(offset)
            elif kind in ("newline", "break"):
                statement.line_ends.append(source.original_offset(start))
                if kind == "newline":
                    comments.statements.append(_Statement())
        comments.statements[-1].line_ends.append(len(source.original))
        return comments


def _reach(ignore: re.Match[str]) -> str:
    return (ignore["reach"] or "statement").lower()


def _read_comment(comment: str, offset: int, statement: _Statement) -> list[Directive]:
    """Return the directives of a comment, and give `statement` its own."""
    directives = []
    for match in (*_NOQA.finditer(comment), *_IGNORE.finditer(comment)):
        listed, is_ignore = match["codes"], match.re is _IGNORE
        words = re.findall(r"\w+" if is_ignore else r"(?<![A-Z])NAN\d+", (listed or "").upper())
        directive = Directive(
            start=offset + match.start(),
            end=offset + match.start() + len(match[0].rstrip(", \t")),
            reach=_reach(match) if is_ignore else "statement",
            codes=None if listed is None else tuple(dict.fromkeys(words)),
            is_shared=not is_ignore,
        )
        directives.append(directive)
        if directive.reach == "statement":
            statement.directives.append(directive)
            if is_ignore and words:
                statement.list_end = offset + match.start("codes") + len(listed.rstrip(", \t"))
    return directives
