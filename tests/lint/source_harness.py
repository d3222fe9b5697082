"""Running the engine on source text."""

import textwrap
from typing import NamedTuple

import libcst as cst
from fastnan_lint.checking import dispatch
from fastnan_lint.checking.checked_file import CheckedFile
from fastnan_lint.checking.selection import Selection
from fastnan_lint.findings import Confidence

IMPORTS = "import math, torch, numpy as np, torch.nn.functional as F; from torch import nn\n"
SIGNATURE = "def f(x, y, p, logits, mask, target, array, cfg, flag, eps=1e-6):\n"


class Finding(NamedTuple):
    line: int
    code: str
    message: str


def full_findings(source, least=Confidence.LOW):
    checked = CheckedFile("a.py", textwrap.dedent(source).encode(), Selection(confidence=least))
    assert not checked.problems
    return checked.findings()


def lint(source, *, strict=False):
    """Return the findings in a whole file, in line order."""
    found = full_findings(source, Confidence.LOW if strict else Confidence.MEDIUM)
    return sorted(Finding(finding.start.line, finding.code, finding.message) for finding in found)


def hazards(*cells, least=Confidence.MEDIUM):
    """Return the hazards of cells, given as text or as trees."""
    modules = [cst.parse_module(cell) if isinstance(cell, str) else cell for cell in cells]
    return [hazard for hazard in dispatch.Checker().check(modules) if hazard.confidence >= least]


def codes(body, *, strict=False):
    """Return the codes found in a function body, or in a class, with the usual imports and parameters."""
    body = textwrap.dedent(body).strip()
    source = body if body.startswith("class ") else SIGNATURE + textwrap.indent(body, "    ")
    findings = lint(f"{IMPORTS}{source}\n", strict=strict)
    assert not findings or dispatch.may_hold_finding(body)  # the signature's `eps` alone passes the screening
    return [finding.code for finding in findings]


def cases(text):
    """Split a block of examples. An example is one line, with the indented lines and `|` lines after it."""
    found = []
    for line in text.strip().splitlines():
        if line.startswith((" ", "|")):
            found[-1] += "\n" + line.removeprefix("|")
        elif line:
            found.append(line)
    return found
