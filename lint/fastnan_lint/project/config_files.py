"""Settings in TOML: a project's pyproject.toml, and what `--config` names or spells out."""

import os
from collections.abc import Sequence
from typing import Any

from fastnan_lint.findings import SourceError, UsageError
from fastnan_lint.project.options import Options, read_options


def read_pyproject(folder: str) -> Options | None:
    """Return the folder's own `[tool.fastnan]`, if it has one."""
    path = os.path.join(folder, "pyproject.toml")
    return _tool_table(_read_toml(path), path, folder) if os.path.isfile(path) else None


def read_config_flags(values: Sequence[str], root: str) -> tuple[Options | None, list[Options]]:
    """Return the file that `--config` names, and its `KEY = VALUE` pairs. Their paths start at `root`."""
    paths = [value for value in values if "=" not in value or os.path.exists(value)]
    if len(paths) > 1:
        raise UsageError(f"--config: only one file can be given, not {paths[0]} and {paths[1]}")
    pairs = [value for value in values if value not in paths]
    overrides = [read_options(_parse(pair, f"--config '{pair}'"), root, "--config: ") for pair in pairs]
    return (_read_named_file(paths[0], root) if paths else None), overrides


def _read_named_file(path: str, root: str) -> Options:
    content = _read_toml(os.path.expanduser(path))
    if os.path.basename(path) == "pyproject.toml" or "tool" in content:
        return _tool_table(content, path, root) or Options(root)
    return read_options(content, root, f"{path}: ")


def _read_toml(path: str) -> dict[str, Any]:
    from fastnan_lint.sources.files import read_file
    from fastnan_lint.sources.script import decode

    try:
        return _parse(decode(read_file(path)[0], "utf-8-sig"), path)
    except SourceError as error:
        raise UsageError(f"{path}: {error}") from None


def _parse(text: str, origin: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{origin}: invalid TOML: {error}") from None


def _tool_table(content: dict[str, Any], path: str, root: str) -> Options | None:
    tools = content.get("tool")
    if not isinstance(tools, dict):
        return None
    for name in tools:
        if name != "fastnan" and name.lower() in ("fastnan", "fastnan-lint", "fastnan_lint"):
            raise UsageError(f"{path}: unknown table [tool.{name}]; did you mean [tool.fastnan]?")
    if "fastnan" not in tools:
        return None
    if not isinstance(tools["fastnan"], dict):
        raise UsageError(f"{path}: tool.fastnan: expected a table")
    return read_options(tools["fastnan"], root, f"{path}: tool.fastnan.")
