"""Ruling a file out by its text, which saves parsing it."""

import re

from fastnan_lint.analysis.operations.spellings import words_for
from fastnan_lint.rules import RULES

_STRING = r"""
    {0}{0}{0} (?: [^{0}\\]++ | \\. | {0}(?!{0}{0}) )*+ {0}{0}{0}
  | {0} (?: [^{0}\\\r\n]++ | \\. )*+ {0}
"""
_PROSE = re.compile(
    rf"\#[^\r\n]* | {_STRING.format(chr(34))} | {_STRING.format(chr(39))}", re.VERBOSE | re.DOTALL
)
_NAMING = re.compile(r"\W*(nan|inf|infinity|float16|half|.*HalfTensor)\W*", re.IGNORECASE)
_OPERATORS = {
    "div": r'/(?<!//)(?!/|\s*"")',  # and no path
    "pow": r"\*\*(?<![(,{]\*\*)(?<!, \*\*)(?!\s*\d+(?![\w.])|kwargs\b)",  # unless by a whole number
    **dict.fromkeys(["add", "sub", "neg", "mul", "matmul"], r"[-+*@]"),
    **dict.fromkeys(["floor_divide", "remainder"], r"//|%"),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"], r"[=!]=|[<>&|~]"),
    **dict.fromkeys(["index", "setitem", "masked_fill"], r"\["),
}
_WATCHED = {name for rule in RULES.values() if rule.needs is None for name in rule.operations}
# Every finding needs one of these in the code. Separate searches are faster than one with alternatives.
_SIGNS = [
    re.compile(pattern)
    for pattern in (
        *sorted({_OPERATORS[name] for name in _WATCHED if name in _OPERATORS}),
        *(rule.needs for rule in RULES.values() if rule.needs is not None),
    )
]
_WORD = re.compile(r"\w+")
# An imported function can fail on what these make, though the file itself holds nothing that can.
_PASSED_ON = {"softmax", "sigmoid", "relu", "sum", "norm", "std", "cosine_similarity"}
_RISKY_WORDS = frozenset(word for name in _WATCHED | _PASSED_ON for word in words_for(name))


def may_hold_finding(text: str) -> bool:
    """Tell cheaply whether `text` needs analysing. False is a promise that it has no finding."""
    code = _PROSE.sub(_without_prose, text)
    if any(sign.search(code) for sign in _SIGNS):
        return True
    return any(word.removesuffix("_") in _RISKY_WORDS for word in set(_WORD.findall(code)))


def _without_prose(match: re.Match[str]) -> str:
    """Drop comments and strings, except those that may hold code or name a number or a dtype."""
    text = match[0]
    if text.startswith("#"):
        return ""
    is_formatted = not {"f", "t"}.isdisjoint(match.string[max(match.start() - 2, 0) : match.start()].lower())
    return text if (is_formatted and "{" in text) or _NAMING.fullmatch(text) else '""'
