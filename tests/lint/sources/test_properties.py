"""Seeded searches: formatting changes no finding, and no input crashes the notebook reader or the fixer."""

import ast
import io
import json
import random
import textwrap
import tokenize

import libcst as cst
import pytest
from fastnan_lint.rules import RULES
from fastnan_lint.sources.positions import Positions
from libcst.metadata import MetadataWrapper, PositionProvider

from tests.lint.command_harness import FIXABLE, LOG, findings, lint, notebook, read, write

IMPORTS = (
    "import math\nimport numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
)
EXAMPLES = [IMPORTS + textwrap.dedent(rule.bad) for rule in RULES.values()]


def reformat(source, chance):
    """Return the same program with other spaces, comments, line breaks, indents and line ends."""
    indent, level, depth, pieces, at_start = chance.choice(["\t", " ", "      "]), 0, 0, [], True
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        level += (token.type == tokenize.INDENT) - (token.type == tokenize.DEDENT)
        if token.type == tokenize.NEWLINE:
            pieces.append(chance.choice(["\n", "  # log(0) é\n", "\n\n", " \n\f\n", "\n# '(\n"]))
            at_start = True
        elif token.string.strip() and token.type != tokenize.COMMENT:
            gaps = [" ", " ", "  ", "\t", *(["\n", " # )\n  "] if depth else [" \\\n "])]
            pieces += [indent * level if at_start else chance.choice(gaps), token.string]
            depth += (token.string in "([{") - (token.string in ")]}")
            at_start = False
    return chance.choice(["", "\ufeff"]) + "".join(pieces).replace("\n", chance.choice(["\n", "\r\n"]))


def tree(source):
    return ast.dump(ast.parse(source.encode()))


def what_is_found(source):
    """Return each finding's code, with all the code from its position on."""
    write("a.py", source)
    lines = source.removeprefix("\ufeff").split("\n")
    found = []
    for finding in findings("--strict"):
        rest = [lines[finding["line"] - 1][finding["column"] - 1 :], *lines[finding["line"] :]]
        code = "".join(line.partition("#")[0] for line in rest)
        found.append((finding["code"], "".join(code.replace("\\", "").split())))
    return found


@pytest.mark.parametrize("source", EXAMPLES, ids=RULES)
def test_formatting_changes_no_finding(source):
    chance = random.Random(source)
    expected = what_is_found(source)
    assert expected
    for _ in range(6):
        variant = reformat(source, chance)
        assert tree(variant) == tree(source)
        assert what_is_found(variant) == expected, variant


def test_positions_agree_with_libcst():
    """Fails if libcst's private printing protocol moves."""
    chance = random.Random(0)
    for example in EXAMPLES:
        text = reformat(example, chance).removeprefix("\ufeff").replace("\f", "")
        module = cst.parse_module(text)
        positions = Positions(module, text)
        for node, expected in (
            MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider).items()
        ):
            if isinstance(node, cst.Call | cst.BinaryOperation | cst.Name | cst.Return | cst.Assign):
                for offset, position in zip(
                    positions.span(node), (expected.start, expected.end), strict=True
                ):
                    before = text[:offset].split("\n")
                    assert (len(before), len(before[-1])) == (position.line, position.column)


SHAPES = [
    "torch.log({})",
    "({}).log()",
    "({}).softmax(1).log()",
    "torch.log(1 - torch.sigmoid({}))",
    "torch.log(1 + torch.exp({}))",
    "np.log(np.exp({}).sum(axis=1))",
    "1 / (1 + torch.exp(-{}))",
    "{} / {}.sum() + eps",
    "torch.sqrt({}) + eps",
    "({}) ** 0.3",
    "torch.acos({})",
    "({} == np.nan)",
    "({} if x else {})",
    "-{}",
    "(y := {})",
    "[{} for x in x]",
    "math.log(abs({}))",
]
STATEMENTS = [
    "return {}",
    "x /= {}",
    "if {}: pass",
    "with torch.autograd.detect_anomaly():\n        y = {}",
    "torch.autograd.set_detect_anomaly(True); y = {}",
]


def expression(chance, depth):
    if not depth:
        return chance.choice(["x", "x.abs()", "(x - 1)", "x[0]"])
    return chance.choice(SHAPES).format(expression(chance, depth - 1), expression(chance, 0))


@pytest.mark.parametrize("seed", range(8))
def test_the_fixer_settles_on_code_that_parses_and_keeps_its_comments(seed):
    chance, changed = random.Random(seed), 0
    for _ in range(12):
        statement = chance.choice(STATEMENTS).format(expression(chance, chance.randint(1, 3)))
        source = f"{IMPORTS}def f(x, eps=1e-8):\n    {statement}\n"
        source = reformat(source, chance) if chance.random() < 0.5 else source
        write("a.py", source)
        result = lint("--strict", "--fix", "--unsafe-fixes")
        assert result.status != 2, (source, result.err)
        after = read("a.py")
        changed += tree(after) != tree(source)
        assert after.count("#") == source.count("#")
        assert lint("--strict", "--fix", "--unsafe-fixes").err == ""
        assert lint("--strict", "--add-ignores").status == 0
        assert tree(read("a.py")) == tree(after) and findings("--strict") == []
    assert changed


FRAGMENTS = [
    *"%!?()[]{}'\"\\#;:=\n\n\r\t\f é\0\ud800",
    *["%%time\n", "%time ", "%%bash\n", "x = ", "pip ", "time ", "f'{", '"""', "    ", "if x:\n"],
    *["torch.log(x.softmax(1))", "x.sigmoid().log()\n", "torch.autograd.set_detect_anomaly(True)\n"],
]
ODD_VALUES = [None, 1, True, "", "code", [], [None], [[]], {}, {"source": 1}]


def damage(value, chance):
    """Replace or drop one value somewhere inside."""
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if value[key] and isinstance(value[key], dict | list) and chance.random() < 0.7:
        damage(value[key], chance)
    elif chance.random() < 0.3:
        del value[key]
    else:
        value[key] = chance.choice(ODD_VALUES)


@pytest.mark.parametrize("seed", range(4))
def test_no_notebook_crashes_the_reader(seed):
    chance = random.Random(seed)
    for _ in range(60):
        content = json.loads(notebook(LOG, "", FIXABLE))
        content["cells"][1]["source"] = chance.choices(FRAGMENTS, k=chance.randint(1, 6))
        if chance.random() < 0.3:
            damage(content, chance)
        data = bytearray(json.dumps(content, indent=chance.choice([None, 1])).encode())
        if chance.random() < 0.2:
            data[chance.randrange(len(data))] = chance.randrange(256)
        path = write("nb.ipynb", bytes(data))
        result = lint(*chance.choice([["--fix", "--unsafe-fixes"], ["--add-ignores"], ["--diff"]]))
        assert "internal error" not in result.err and "not rewritten" not in result.err, data
        if path.read_bytes() != data:
            assert len(json.loads(path.read_bytes())["cells"]) == len(content["cells"])
