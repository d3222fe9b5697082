"""Ruling a file out by its text, which saves parsing it."""

import re

from fastnan_lint.analysis.operations.spellings import ALIASES, LAYERS
from fastnan_lint.analysis.queries.domains import PARTIAL
from fastnan_lint.analysis.queries.exponentials import GROWING
from fastnan_lint.analysis.values.precision import DTYPES

_STRING = r"""
    {0}{0}{0} (?: [^{0}\\]++ | \\. | {0}(?!{0}{0}) )*+ {0}{0}{0}
  | {0} (?: [^{0}\\\r\n]++ | \\. )*+ {0}
"""
_PROSE = re.compile(
    rf"\#[^\r\n]* | {_STRING.format(chr(34))} | {_STRING.format(chr(39))}", re.VERBOSE | re.DOTALL
)
_NAMING = re.compile(r"\W*(nan|inf|infinity|float16|half|.*HalfTensor)\W*", re.IGNORECASE)
# Every finding needs one of these in the code. Separate searches are faster than one with alternatives.
_SIGNS = [
    re.compile(pattern)
    for pattern in (
        r'/(?<!//)(?!/|\s*"")',  # a division, and no path
        r"\*\*(?<![(,{]\*\*)(?<!, \*\*)(?!\s*\d+(?![\w.])|kwargs\b)",  # a power, unless by a whole number
        r"\d(?:\d{4}|[eE]\+?\d|_\d{3}|\s*\*\*)",  # a number that may not fit in float16
        r"Norm\w*\s*\(",  # a layer that may get its eps by position
    )
]
_WORD = re.compile(r"\w+")
_OPERATIONS = (
    PARTIAL | GROWING | {"std", "var", "mean", "median", "mse_loss", "isnan", "isfinite", "detect_anomaly"}
)
_RISKY_WORDS = frozenset(
    word.lower()
    for word in (
        *_OPERATIONS,
        *(alias for alias, name in (ALIASES | LAYERS).items() if name in _OPERATIONS),
        *(spelling for spelling, dtype in DTYPES.items() if dtype == "float16"),
        *("addcdiv", "std_mean", "var_mean", "eps", "nan", "inf", "infty", "infinity", "ninf", "pinf"),
    )
)


def may_hold_finding(text: str) -> bool:
    """Tell cheaply whether `text` needs analysing. False is a promise that it has no finding."""
    code = _PROSE.sub(_without_prose, text)
    if any(sign.search(code) for sign in _SIGNS):
        return True
    return any(word.removesuffix("_") in _RISKY_WORDS for word in set(_WORD.findall(code.lower())))


def _without_prose(match: re.Match[str]) -> str:
    """Drop comments and strings, except those that may hold code or name a number or a dtype."""
    text = match[0]
    if text.startswith("#"):
        return ""
    is_formatted = not {"f", "t"}.isdisjoint(match.string[max(match.start() - 2, 0) : match.start()].lower())
    return text if (is_formatted and "{" in text) or _NAMING.fullmatch(text) else '""'
