"""A function's findings do not depend on the order in which the others were read."""

import ast
import random
from pathlib import Path

import pytest

from tests.lint.source_harness import full_findings

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Functions that share a helper, a global, an import or an attribute, which is how one could sway another.
ENTANGLED = f"""
from torch import nn
from data import shared

def as_array(): return shared.sum(axis=1)
def as_tensor(): return shared.norm(dim=1)
def divides(x): return x / (shared - x)
def imports():
    import torch
def passes_on(x, scale): return x if scale is None else x.softmax(1)
def opaque_first(x): return passes_on(x, x), costly(x, True)
def takes_log(x): return passes_on(x, 2).log(), costly(x, False).log()
def costly(x, slow):
    if slow:
        x = {" + ".join(["x.abs()"] * 300)}
    return x.sigmoid()

class A(nn.Module):
    def uses_last(self, x): return x / self.last
    def __init__(self): self.first, self.middle, self.last = 1, 1, 1
    def sets_first(self, x): self.first = x.sum(1)
    def sets_first_too(self, x): self.first = x.norm(dim=1)
    def sets_middle(self): self.middle = self.first
    def sets_last(self): self.last = self.middle
    def uses_first(self, x): return x / self.first
    def uses_middle(self, x): return x / self.middle
"""


def shuffled(source, seed):
    tree = ast.parse(source)
    for holder in [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))]:
        places = [n for n, node in enumerate(holder.body) if isinstance(node, ast.FunctionDef)]
        functions = random.Random(seed).sample([holder.body[n] for n in places], len(places))
        for place, function in zip(places, functions, strict=True):
            holder.body[place] = function
    return ast.unparse(tree)


def report(source):
    return sorted(
        (f.source_line, f.start.column, f.code, f.confidence, f.evidence.rpartition(" on ")[0])
        for f in full_findings(source)
    )


@pytest.mark.parametrize(
    "source", [ENTANGLED, (FIXTURES / "risky.py").read_text()], ids=["entangled", "risky"]
)
def test_shuffled_functions_get_the_same_findings(source):
    first, *others = (report(shuffled(source, seed)) for seed in range(6))
    assert len(first) >= 4 and all(other == first for other in others)
