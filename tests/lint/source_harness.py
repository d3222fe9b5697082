"""Running the engine on source text."""

import textwrap
from typing import NamedTuple

import libcst as cst
from fastnan_lint.checking import dispatch
from libcst.metadata import MetadataWrapper, PositionProvider

IMPORTS = "import math, torch, numpy as np, torch.nn.functional as F; from torch import nn\n"
SIGNATURE = "def f(x, y, p, logits, mask, target, array, cfg, flag, eps=1e-6):\n"


class Finding(NamedTuple):
    line: int
    code: str
    message: str


def lint(source, *, strict=False):
    """Return the findings in a whole file, in line order."""
    module = cst.parse_module(textwrap.dedent(source))
    positions = {}

    def line(node):
        if not positions:
            positions.update(MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider))
        return positions[node].start.line

    hazards = dispatch.check([module], strict=strict, line_of=lambda node: f"line {line(node)}")
    assert not hazards or dispatch.may_hold_finding(source)
    return sorted(Finding(line(hazard.node), hazard.code, hazard.message) for hazard in hazards)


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
