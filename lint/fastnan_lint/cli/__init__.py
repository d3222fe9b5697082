"""The command: its arguments, its worker processes and its output."""

from fastnan_lint.cli.entry_point import main

__all__ = ["main"]
