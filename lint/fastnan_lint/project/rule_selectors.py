"""Rule codes and their prefixes, as users write them."""

import re
from collections.abc import Container, Iterable, Sequence

from fastnan_lint.catalogue import Code
from fastnan_lint.findings import UsageError


def nearest(word: str, choices: Iterable[str]) -> str:
    from difflib import SequenceMatcher

    return max(choices, key=lambda choice: SequenceMatcher(None, word.lower(), choice.lower()).ratio())


def read_selectors(words: Iterable[str], origin: str) -> tuple[str, ...]:
    """Return code prefixes, with "" for ALL. `origin` names the setting, for the error."""
    selectors = []
    for word in words:
        if word != "ALL" and not (word.startswith("NAN") and any(code.startswith(word) for code in Code)):
            raise unknown_code(word, origin)
        selectors.append(word.removeprefix("ALL"))
    return tuple(selectors)


def unknown_code(word: str, origin: str) -> UsageError:
    from fastnan_lint.rules import RULES

    if digits := re.search(r"\d{1,9}$", word):
        suggestion: str = min(Code, key=lambda code: abs(int(code.removeprefix("NAN")) - int(digits[0])))
    else:
        spellings: dict[str, str] = {rule.name: code for code, rule in RULES.items()}
        spellings |= {selector: selector for selector in (*Code, "NAN", "ALL")}
        suggestion = spellings[nearest(word, spellings)]
    return UsageError(f"{origin}: unknown rule code '{word}'; did you mean '{suggestion}'?")


def apply_selectors(codes: Container[Code], select: Sequence[str], ignore: Sequence[str]) -> set[Code]:
    """Return the codes that are then on. As in ruff, the longer prefix wins, and `ignore` wins a tie."""

    def longest(selectors: Sequence[str], code: Code) -> int:
        return max((len(selector) for selector in selectors if code.startswith(selector)), default=-1)

    return {
        code
        for code in Code
        if longest(select, code) > longest(ignore, code) or (code in codes and longest(ignore, code) < 0)
    }
