"""The rule codes. Imports nothing heavy, so that a run-time diagnosis can name the same rule as a finding.

A rule's file gives its code and its name: `rules/nan001_unguarded_log.py` makes `Code.UNGUARDED_LOG`,
which is "NAN001". Codes are released: never renumber or reuse one.
"""

import os
import re
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:

    class _Members(type):
        def __getattr__(cls, name: str) -> "Code": ...
        def __iter__(cls) -> Iterator["Code"]: ...

    class Code(str, metaclass=_Members):
        name: str
        value: str

else:
    _FILES = sorted(os.listdir(os.path.join(os.path.dirname(__file__), "rules")))
    _RULES = filter(None, (re.fullmatch(r"(NAN\d{3})_(\w+)\.PY", file.upper()) for file in _FILES))
    Code = StrEnum("Code", {rule[2]: rule[1] for rule in _RULES}, module=__name__)


# No rule, and so neither selected nor silenced: a suppression that `--report-unused-ignores` found stale.
UNUSED_IGNORE = "NAN100"
