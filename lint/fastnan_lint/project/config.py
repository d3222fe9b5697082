"""Settings: `[tool.fastnan]` of the nearest pyproject.toml that has one, overridden by the command line."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fastnan_lint.catalogue import Code
from fastnan_lint.checking.selection import Selection
from fastnan_lint.findings import Confidence, SourceError, UsageError
from fastnan_lint.project.patterns import UserPatterns
from fastnan_lint.project.rule_selectors import apply_selectors, nearest, read_selectors

KEYS = ("select", "ignore", "exclude", "per-file-ignores", "strict", "confidence")


@dataclass(frozen=True)
class _FileIgnores:
    patterns: UserPatterns
    negated: bool  # applies to the files that do not match
    selectors: tuple[str, ...]


@dataclass(frozen=True)
class Options:
    """The settings of one table, or of the command line. None stands for a setting that is not given."""

    root: str
    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    exclude: UserPatterns | None = None
    per_file_ignores: tuple[_FileIgnores, ...] | None = None
    strict: bool | None = None
    confidence: Confidence | None = None


def read_options(table: Mapping[str, Any], root: str, origin: str) -> Options:
    """Validate settings. `origin`, followed by a key, says where a setting came from."""
    for key in table:
        if key not in KEYS:
            raise UsageError(f"{origin}{key}: unknown key; did you mean '{nearest(key, KEYS)}'?")
    if not isinstance(table.get("strict", False), bool):
        raise UsageError(f"{origin}strict: expected true or false, not {table['strict']!r}")

    def selectors(key: str) -> tuple[str, ...]:
        return read_selectors(_strings(table[key], origin + key), origin + key)

    exclude = _strings(table.get("exclude", []), origin + "exclude")
    return Options(
        root=root,
        select=selectors("select") if "select" in table else None,
        ignore=selectors("ignore") if "ignore" in table else (),
        exclude=_patterns(root, exclude, origin + "exclude") if "exclude" in table else None,
        per_file_ignores=_file_ignores(table.get("per-file-ignores"), root, origin + "per-file-ignores"),
        strict=table.get("strict"),
        confidence=_confidence(table, origin),
    )


def _confidence(table: Mapping[str, Any], origin: str) -> Confidence | None:
    """`strict` is another way to say "low"."""
    if "confidence" not in table:
        return Confidence.LOW if table.get("strict") else None
    word = table["confidence"]
    level = next((level for level in Confidence if level.label == word), None)
    if level is None:
        raise UsageError(f"{origin}confidence: expected high, medium or low, not {word!r}")
    if "strict" in table and table["strict"] != (level is Confidence.LOW):
        raise UsageError(f"{origin}confidence: '{word}' contradicts the strict setting; give one of the two")
    return level


def _strings(value: Any, origin: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise UsageError(f"{origin}: expected a list of strings, not {value!r}")
    return value


def _patterns(root: str, patterns: Iterable[str], origin: str) -> UserPatterns:
    try:
        return UserPatterns(root, patterns)
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from None


def _file_ignores(table: Any, root: str, origin: str) -> tuple[_FileIgnores, ...] | None:
    if table is None:
        return None
    if not isinstance(table, dict):
        raise UsageError(f"{origin}: expected a table of patterns and lists of codes, not {table!r}")
    return tuple(
        _FileIgnores(
            _patterns(root, [pattern.removeprefix("!")], origin),
            negated=pattern.startswith("!"),
            selectors=read_selectors(_strings(codes, f"{origin}: {pattern}"), f"{origin}: {pattern}"),
        )
        for pattern, codes in table.items()
    )


def _read_pyproject(folder: str) -> Options | None:
    path = os.path.join(folder, "pyproject.toml")
    if not os.path.isfile(path):
        return None
    import tomllib

    from fastnan_lint.sources.files import read_file
    from fastnan_lint.sources.script import decode

    try:
        tools = tomllib.loads(decode(read_file(path)[0], "utf-8-sig")).get("tool")
    except SourceError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: invalid TOML: {error}") from None
    if not isinstance(tools, dict):
        return None
    for name in tools:
        if name != "fastnan" and name.lower() in ("fastnan", "fastnan-lint", "fastnan_lint"):
            raise UsageError(f"{path}: unknown table [tool.{name}]; did you mean [tool.fastnan]?")
    if "fastnan" not in tools:
        return None
    if not isinstance(tools["fastnan"], dict):
        raise UsageError(f"{path}: tool.fastnan: expected a table")
    return read_options(tools["fastnan"], folder, f"{path}: tool.fastnan.")


class Configuration:
    """Answers for any absolute path, reading each pyproject.toml once."""

    def __init__(self, flags: Options) -> None:
        self._flags = flags
        self._by_folder: dict[str, Options | None] = {}

    def _project(self, folder: str) -> Options | None:
        if folder not in self._by_folder:
            parent = os.path.dirname(folder)
            own = _read_pyproject(folder)
            self._by_folder[folder] = own or (self._project(parent) if parent != folder else None)
        return self._by_folder[folder]

    def root(self, path: str) -> str:
        """Return the folder of the file's project, or else the current one."""
        return (self._project(os.path.dirname(path)) or self._flags).root

    def exclude(self, folder: str) -> UserPatterns | None:
        """Return the patterns that exclude entries of `folder`."""
        project = self._project(folder)
        return self._flags.exclude or (project.exclude if project else None)

    def selection(self, path: str, outer_root: str) -> Selection:
        """`outer_root` is where patterns start for a file outside the folder that they were given in."""
        flags = self._flags
        project = self._project(os.path.dirname(path)) or Options(flags.root)
        codes = apply_selectors(Code, project.select, project.ignore)
        codes = apply_selectors(codes, flags.select, flags.ignore)
        for entry in flags.per_file_ignores or project.per_file_ignores or ():
            if entry.patterns.match(path, outer_root=outer_root) != entry.negated:
                codes = apply_selectors(codes, None, entry.selectors)
        select = flags.select or project.select or ()
        confidence = flags.confidence or project.confidence or Confidence.MEDIUM
        return Selection(
            codes=frozenset(codes),
            confidence=max(confidence, Confidence.MEDIUM) if flags.strict is False else confidence,
            named=frozenset(code for code in codes if code in select),
        )
