"""Which paths git ignores."""

import os
from dataclasses import dataclass
from pathlib import Path

from fastnan_lint.project.patterns import Patterns, relative_to


def _is_repository(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _lines(path: str) -> list[str]:
    try:
        data = Path(path).read_bytes() if os.path.isfile(path) else b""
    except OSError:
        data = b""
    text = data.decode("utf-8-sig", "surrogateescape")
    return [line.removesuffix("\r") for line in text.split("\n")]


def _git_folder(repository: str) -> str:
    """Return the folder that holds `info/exclude`. In a worktree or a submodule, `.git` only points to it."""
    folder = os.path.join(repository, ".git")
    if pointer := _lines(folder)[0]:
        folder = os.path.join(repository, pointer.removeprefix("gitdir: "))
    return os.path.join(folder, _lines(os.path.join(folder, "commondir"))[0])


def _git_setting(repository: str, kind: str, key: str) -> str | None:
    """Ask git, because a setting may come from any of several files and their includes."""
    import subprocess

    command = ["git", "-C", repository, "config", f"--type={kind}", "--get", key]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if answer.returncode else os.fsdecode(answer.stdout).removesuffix("\n")


def _personal_ignore_file(repository: str) -> str:
    named = _git_setting(repository, "path", "core.excludesFile")
    if named is not None:
        return os.path.join(repository, named)
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(settings, "git", "ignore")


@dataclass(frozen=True)
class Ignored:
    """The ignore files in force in one folder, the innermost first."""

    layers: tuple[Patterns, ...] = ()
    fold_case: bool = False

    def inside(self, folder: str) -> "Ignored":
        """Return what is in force in a subfolder. A repository of its own starts afresh."""
        outer = self
        if _is_repository(folder):
            outer = Ignored(fold_case=_git_setting(folder, "bool", "core.ignoreCase") == "true")
            for path in (_personal_ignore_file(folder), os.path.join(_git_folder(folder), "info", "exclude")):
                outer = outer._with(path, folder)
        own = os.path.join(folder, ".gitignore")
        return outer if os.path.islink(own) else outer._with(own, folder)  # git does not follow such a link

    def _with(self, path: str, root: str) -> "Ignored":
        lines = [line for line in _lines(path) if line and not line.startswith("#")]
        if not lines:
            return self
        return Ignored((Patterns(root, lines, fold_case=self.fold_case), *self.layers), self.fold_case)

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
