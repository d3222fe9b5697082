"""Patterns in the syntax of .gitignore, matched below one folder and never against its parents' names."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch


def relative_to(path: str, folder: str) -> str | None:
    """Return an absolute path as seen from `folder`, with forward slashes, if it is inside."""
    prefix = folder.rstrip(os.sep) + os.sep
    return path[len(prefix) :].replace(os.sep, "/") if path.startswith(prefix) else None


class Patterns:
    """Raises `ValueError` for a malformed pattern."""

    def __init__(self, root: str, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec  # slow to import, and a run on one file rarely needs it

        self.root = root
        self._lines = [line for line in lines if line]
        try:
            self._spec = GitIgnoreSpec.from_lines(self._lines)
        except re.error as error:
            raise ValueError(f"invalid pattern: {error.msg}") from None

    def own_verdict(self, path: str, *, is_folder: bool) -> bool | None:
        """Return True for a match, False for a match of a `!` pattern, and None if no pattern speaks.

        As in git, a pattern that matches only a folder above `path` does not speak.
        """
        relative = relative_to(path, self.root)
        if not relative:
            return None
        result = self._spec.check_file(relative + "/" * is_folder)
        if result.index is None or "/" not in relative:
            return result.include
        folder, _, name = relative.rpartition("/")
        last_part = self._lines[result.index].strip().lstrip("!").rstrip("/").rpartition("/")[2]
        is_inherited = self._spec.check_file(f"{folder}/").index == result.index
        return None if is_inherited and not fnmatch(name, last_part) else result.include


class UserPatterns(Patterns):
    """Patterns as people write them in settings, where `./a`, `../a` and an absolute path mean a path."""

    def __init__(self, root: str, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        super().__init__(root, (re.sub(r"^\./", "/", pattern.replace(os.sep, "/")) for pattern in patterns))
        paths = (
            os.path.normpath(os.path.join(root, pattern))
            for pattern in patterns
            if os.path.isabs(pattern) or pattern.startswith("..")
        )
        # `/src` is also how .gitignore says "src, at the top", even in a project that lies below /src.
        self._paths = [path for path in paths if not fnmatch(root + os.sep, path + os.sep + "*")]

    def match(self, path: str, *, is_folder: bool = False, outer_root: str | None = None) -> bool:
        """A path that is not below the root is seen from `outer_root`, if there is one."""
        if any(fnmatch(path + os.sep, named + os.sep + "*") for named in self._paths):
            return True
        relative = relative_to(path, self.root) or (outer_root and relative_to(path, outer_root))
        return bool(relative) and self._spec.match_file(f"{relative}{'/' * is_folder}")
