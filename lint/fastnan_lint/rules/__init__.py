"""The rules, one to a file."""

from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Rule

__all__ = ["RULES", "Rule"]

RULES: dict[Code, Rule] = {}
