"""Patterns in the syntax of .gitignore, matched below one folder and never against its parents' names."""

import os
from collections.abc import Iterable


def relative_to(path: str, folder: str) -> str | None:
    """Return an absolute path as seen from `folder`, with forward slashes, if it is inside."""
    prefix = folder.rstrip(os.sep) + os.sep
    return path[len(prefix) :].replace(os.sep, "/") if path.startswith(prefix) else None


class Patterns:
    """Raises `ValueError` for a malformed pattern."""

    def __init__(self, root: str, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec  # slow to import, and a run on one file rarely needs it

        self.root = root
        self._spec = GitIgnoreSpec.from_lines(lines)

    def verdict(self, path: str, *, is_folder: bool = False, outer_root: str | None = None) -> bool | None:
        """Return True for a match, False for a match of a `!` pattern, and None if no pattern speaks.

        A path that is not below the root is seen from `outer_root`, if there is one.
        """
        relative = relative_to(path, self.root) or (outer_root and relative_to(path, outer_root))
        return self._spec.check_file(relative + "/" * is_folder).include if relative else None


def user_patterns(root: str, patterns: Iterable[str]) -> Patterns:
    """Read patterns as people write them in options, where `./a` and an absolute path mean a path."""
    lines = []
    for pattern in patterns:
        if os.sep == "\\":
            pattern = pattern.replace("\\", "/")
        if pattern.startswith("./"):
            pattern = pattern[1:]
        elif os.path.isabs(pattern) and (inside := relative_to(os.path.normpath(pattern), root)):
            pattern = "/" + inside
        lines.append(pattern)
    return Patterns(root, lines)
