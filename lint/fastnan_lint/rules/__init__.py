"""The rules, one to a file. Each file that is named for a code is found, and nothing else lists it."""

from importlib import import_module

from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Rule

__all__ = ["RULES", "Rule"]


def _rule_of(code: Code) -> Rule:
    module = import_module(f"{__name__}.{code}_{code.name}".lower())
    rules = [value for value in vars(module).values() if isinstance(value, Rule)]
    if len(rules) != 1:
        raise ImportError(f"{module.__file__} must define exactly one @rule")
    return rules[0]


RULES: dict[Code, Rule] = {code: _rule_of(code) for code in Code}
