"""Imports within the project are followed, and what they lead to is reported at the caller."""

import os
from pathlib import Path

import pytest

from tests.lint.command_harness import findings, lint, notebook, read, write

HELPERS = """\
import torch
import torch.nn.functional as F
from torch import nn

NO_EPS, EPS = 0.0, 1e-6

def floor(p):
    return p.clamp(min=EPS)

def floor_rows(p):
    rows = p.flatten(1)
    rows = floor(rows)
    rows = rows.view_as(p)
    return rows

def positive_part(x):
    return F.relu(x)

def population(mask):
    return mask.sum()

def surprise(p):
    return -torch.log(p)  # fastnan: ignore

class Critic(nn.Module):
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
        self.eps = EPS

    def forward(self, x):
        return self.net(x)
"""


def caller(imports, body):
    return f"import torch\n{imports}\n\ndef f(x, mask):\n    return {body}\n"


def found(*arguments):
    return [(f["path"], f["line"], f["code"]) for f in findings(*arguments)]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("torch.log(floor(x))", None),
        ("torch.log(floor_rows(x))", None),
        ("surprise(floor(x))", None),
        ("surprise(x)", None),  # the helper's own file answers for an unknown operand
        ("x / (x.norm(dim=1) + EPS)", None),
        ("x / (x.norm(dim=1) + NO_EPS)", "NAN002"),
        ("torch.log(positive_part(x))", "NAN001"),
        ("x.sum() / population(mask)", "NAN002"),
        ("surprise(x.softmax(1))", "NAN006"),
        ("torch.log(Critic()(x))", "NAN006"),
        ("x / (x.norm(dim=1) + Critic().eps)", None),
    ],
)
def test_what_a_helper_returns_and_needs(body, code):
    write("helpers.py", HELPERS)
    write("a.py", caller("from helpers import *", body))
    assert found() == ([("a.py", 5, code)] if code else [])
    assert code or found("--strict") == []


def test_the_message_names_the_helper_and_lines_of_this_file():
    write("helpers.py", HELPERS)
    write("a.py", caller("import helpers as h", "h.surprise(x.softmax(1)), x / h.population(mask)"))
    inside, after = findings()
    assert inside["message"].startswith("in `h.surprise`, log of `p`, which can be 0 (softmax on line 5)")
    assert "(a sum in `population`, called on line 5)" in after["message"]
    lint("--fix", "--unsafe-fixes")
    assert inside["fixable"] is None and read("helpers.py") == HELPERS


@pytest.mark.parametrize(
    ("path", "imports", "call"),
    [
        ("pkg/a.py", "from .helpers import floor", "floor"),
        ("pkg/a.py", "from . import helpers", "helpers.floor"),
        ("pkg/deep/a.py", "from ..helpers import floor as least", "least"),
        ("pkg/a.py", "from pkg.helpers import floor", "floor"),
        ("pkg/a.py", "from helpers import floor", "floor"),
        ("a.py", "import pkg.helpers", "pkg.helpers.floor"),
        ("a.py", "from pkg import floor", "floor"),
        ("a.py", "from pkg import least", "least"),
        ("scripts/a.py", "from pkg import helpers", "helpers.floor"),
        ("tests/a.py", "from library.helpers import floor", "floor"),
        ("a.py", "try:\n    from pkg import floor\nexcept ImportError:\n    floor = None", "floor"),
    ],
)
def test_ways_to_import(path, imports, call):
    write("pyproject.toml", "")
    write("pkg/__init__.py", "from .helpers import *\nfrom pkg.helpers import floor as least\n")
    write(path, caller(imports, f"torch.log({call}(x))"))
    assert len(found(path)) == 1
    write("pkg/helpers.py", HELPERS)
    write("src/library/helpers.py", HELPERS)
    assert found(path, "--strict") == []


def test_a_notebook_and_a_subclass_follow_imports():
    write("helpers.py", HELPERS)
    child = "class Child(Critic):\n    def loss(self, x):\n        return self.net(x).log()"
    write("a.ipynb", notebook("from helpers import Critic", child))
    assert found() == [("a.ipynb", 3, "NAN006")]


def test_nothing_outside_the_project_is_read():
    write("helpers.py", HELPERS)
    write("inner/.git/HEAD", "")
    write("inner/a.py", caller("from helpers import floor", "torch.log(floor(x))"))
    assert found("inner") == [("inner/a.py", 5, "NAN001")]


@pytest.mark.parametrize(
    "content",
    [
        b"def floor(p:",
        b"\xff\xfe\0",
        b"from helpers import floor\n",
        b"from a import *\nfrom helpers import *\n",
        b"def floor(p):\n    return floor(p)\n",
        b"if FAST:\n    floor = abs\nelse:\n    def floor(p):\n        return p.clamp(min=1)\n",
        b"floor = " + b"(" * 5000 + b")" * 5000,
        b"open('ran', 'w')\nfloor = open('ran', 'w')\n",
        None,
    ],
    ids=range(9),
)
def test_a_helper_that_cannot_be_understood_is_unknown_and_never_run(content):
    write("helpers.py", content) if content else os.mkfifo("helpers.py")
    write("a.py", caller("from helpers import *\nfrom helpers import floor", "torch.log(floor(x))"))
    assert found("a.py") == [("a.py", 6, "NAN001")]
    assert not Path("ran").exists()


def test_a_helper_as_windows_saves_it():
    write("helpers.py", b"\xef\xbb\xbf" + HELPERS.replace("\n", "\r\n").encode())
    write("a.py", caller("from helpers import floor", "torch.log(floor(x))"))
    assert found("a.py", "--strict") == []
