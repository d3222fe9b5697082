"""Which paths git ignores."""

import os
from dataclasses import dataclass
from pathlib import Path

from fastnan_lint.project.patterns import Patterns, relative_to


def _is_repository(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _read(path: str, root: str) -> tuple[Patterns, ...]:
    try:
        text = Path(path).read_text("utf-8-sig", "surrogateescape") if os.path.isfile(path) else ""
    except OSError:
        return ()
    lines = [line for line in text.split("\n") if line and _is_pattern(line)]
    return (Patterns(root, lines),) if lines else ()


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        Patterns("", [line])
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Ignored:
    """The ignore files in force in one folder, the innermost first."""

    layers: tuple[Patterns, ...] = ()

    def inside(self, folder: str) -> "Ignored":
        """Return what is in force in a subfolder. A repository of its own starts afresh."""
        outer = self.layers
        if _is_repository(folder):
            outer = _read(os.path.join(folder, ".git", "info", "exclude"), folder)
        return Ignored(_read(os.path.join(folder, ".gitignore"), folder) + outer)

    def matches(self, path: str, *, is_folder: bool) -> bool:
        verdicts = (layer.own_verdict(path, is_folder=is_folder) for layer in self.layers)
        return next((verdict for verdict in verdicts if verdict is not None), False)


def ignored_above(folder: str) -> Ignored:
    """Return what the parents of a named folder ignore in it: nothing, if they ignore the folder itself."""
    parents = [str(parent) for parent in Path(folder).parents]
    repositories = [parent for parent in parents if _is_repository(parent)]
    top = repositories[0] if repositories else os.getcwd()
    if not relative_to(folder, top):
        return Ignored()
    descent = [folder, *parents[: parents.index(top)]][::-1]
    ignored, parent = Ignored(), top
    for child in descent:
        ignored = ignored.inside(parent)
        if ignored.matches(child, is_folder=True):
            return Ignored()
        parent = child
    return ignored
