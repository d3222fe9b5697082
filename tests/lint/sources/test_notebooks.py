import json

import pytest

from tests.lint.command_harness import (
    FIXABLE,
    FIXED,
    LOG,
    cell_sources,
    code_cell,
    findings,
    lint,
    notebook,
    places,
    read,
    write,
)

MARKDOWN = {"cell_type": "markdown", "metadata": {}, "source": ["torch.log(p)"]}
SETUP = "import torch\np = model(batch).relu()"


def test_imports_and_values_carry_over_and_every_cell_counts():
    cells = ["import torch as t", "p = t.relu(model(batch))\nq = p + 1", "t.log(q)\n\ny = 1+t.log(p)"]
    write("nb.ipynb", notebook(MARKDOWN, *cells))
    [line] = lint().out.splitlines()
    assert line.startswith("nb.ipynb:cell 4:3:7: NAN001")
    assert "cell 3, line 1" in line


@pytest.mark.parametrize(
    "lines",
    [
        "%matplotlib inline",
        "%load_ext autoreload\n%autoreload 2",
        "!ls -la (",
        "!echo it's \\\n  long",
        "!!ls",
        "files = !ls *.py",
        "a, b = %sx echo 1 2",
        "d['k'] = !ls",
        "torch.log?",
        "??torch.log",
        "torch.*norm*?",
        "torch.log??  # what is it",
        "%%timeit?",
        "pip install -U 'torch>=2' fastai",
        "cd /content/drive",
        "cd ..",
        "ls *.py",
        "#| export\n#|hide",
        "await load()",
        "async with a as b:\n    pass",
        "if True:\n    !ls\nelse:\n    %pwd",
        "for i in range(3):\n    x = !echo {i}",
        "%time",
        "%time !ls",
        "%timeit?",
        "cat = (1,\n  2)",
        "time = 3\ntime % 2",
        "x = (7\n% 2\n!= 1)",
        "s = '''\n%%bash\n!x (\n'''",
        "s = 'why?'  # really?",
    ],
)
def test_ipython_syntax_does_not_disturb(lines):
    write("nb.ipynb", notebook(SETUP, f"{lines}\ny = torch.log(p)"))
    assert places() == [(2, lines.count("\n") + 2, 5)]


@pytest.mark.parametrize(
    "cell",
    [
        "%time y = torch.log(p)",
        "%time for i in range(3): torch.log(p)",
        "%timeit -n 10 -r3 -q torch.log(p)",
        "y = %time torch.log(p)",
        "time torch.log(p)",
        "if p is not None:\n    %time torch.log(p)",
        "%%time\ny = torch.log(p)",
        "\n%%timeit -n 3\ny = torch.log(p)",
        "#| hide\n%%capture out\n%%time\ny = torch.log(p)",
        "  x = 1\n  if x:\n      y = torch.log(p)",
        "!ls\r\n%time y = torch.log(p)\r\n",
    ],
)
def test_python_inside_magics_is_linted_in_place(cell):
    write("nb.ipynb", notebook(SETUP, cell))
    before = cell[: cell.index("torch.log")].split("\n")
    assert places() == [(2, len(before), len(before[-1]) + 1)]


def test_other_languages_are_passed_over():
    sql = code_cell("SELECT * FROM t", metadata={"vscode": {"languageId": "sql"}})
    write("a.ipynb", notebook(SETUP, "%%bash\nfor f in *; do\ntorch.log(p)", "%%html\n<p>", sql))
    write("r.ipynb", notebook("x <- function(p) { log(p) }", LOG, language="R"))
    assert findings() == []


def test_a_broken_cell_hides_no_other():
    write("nb.ipynb", notebook(SETUP, "%time x = = 1", "torch.log(p)"))
    result = lint()
    assert result.status == 2
    assert result.out.startswith("nb.ipynb:cell 3:1:1: NAN001")
    assert result.err == "nb.ipynb:cell 2:1:11: error: syntax error: invalid syntax\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (notebook(LOG)[:-30], "broken notebook JSON"),
        (notebook(LOG).replace(' "metadata"', '\n<<<<<<< HEAD\n "metadata"', 1), "merge conflict"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("[]", 'no list of "cells"'),
        ('{"worksheets": []}', "format 3"),
        ('{"cells": [3]}', 'cell 1 has no "cell_type"'),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', '"source" of cell 1'),
        pytest.param("[" * 5_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_notebook_gets_one_line(content, cause):
    write("nb.ipynb", content)
    result = lint()
    assert result.status == 2 and result.err.startswith("nb.ipynb: error: ")
    assert cause in result.err and result.err.count("\n") == 1


def test_an_empty_file_is_an_empty_notebook():
    write("nb.ipynb", "")
    assert findings() == []


LAYOUTS = {
    "jupyter": notebook,
    "one line": lambda *cells: notebook(*cells, indent=None, separators=(",", ":")),
    "escaped": lambda *cells: notebook(*cells, indent=2, ensure_ascii=True),
    "windows": lambda *cells: "\ufeff" + notebook(*cells, indent="\t").replace("\n", "\r\n"),
    "escaped slashes": lambda *cells: notebook(*cells).replace("/", "\\/"),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("as_one_string", [False, True])
def test_a_fix_keeps_outputs_and_layout(layout, as_one_string):
    def saved(source):
        source = f'# é 🙂 "a/b" \\\n{source}'
        cell = code_cell(source, outputs=[{"output_type": "stream", "text": [FIXABLE], "source": 1.10}])
        return layout(MARKDOWN, cell | {"source": source} if as_one_string else cell)

    write("nb.ipynb", saved(FIXABLE))
    assert lint("--fix").status == 0
    assert read("nb.ipynb") == saved(FIXED)


def test_fixes_that_add_and_remove_lines_keep_one_string_to_a_line():
    before = "%%time\ntorch.autograd.set_detect_anomaly(True)\ny = torch.log(\n  torch.softmax(x, 1)\n)"
    write("a.ipynb", notebook("import torch\nx = model(batch)", before))
    write(
        "b.ipynb", notebook("from torch import log, sigmoid\nx = model(batch)", "%time y = log(sigmoid(x))")
    )
    assert lint("--fix", "--unsafe-fixes").status == 0
    assert read("a.ipynb") == notebook(
        "import torch\nx = model(batch)", "%%time\ny = torch.log_softmax(x, 1)"
    )
    assert read("b.ipynb") == notebook(
        "from torch import log, sigmoid\nx = model(batch)",
        "import torch.nn.functional as F\n%time y = F.logsigmoid(x)",
    )


def test_a_fix_relies_on_no_import_of_a_later_cell():
    later = "import torch.nn.functional as F"
    write("nb.ipynb", notebook("import torch", "y = model(x).sigmoid().log()", later))
    assert lint("--fix").status == 0
    assert cell_sources("nb.ipynb")[1] == "y = torch.nn.functional.logsigmoid(model(x))"


def test_a_broken_cell_does_not_stop_fixes_elsewhere():
    write("nb.ipynb", notebook("def (", FIXABLE))
    assert lint("--fix").status == 2
    assert cell_sources("nb.ipynb") == ["def (", FIXED]


def test_a_hundred_megabytes_of_outputs():
    def saved(source):
        return notebook(code_cell("plot()", outputs=["IMAGE"] * 10), source).replace("IMAGE", "A" * 10**7)

    path = write("big.ipynb", saved(FIXABLE))
    assert lint("--fix").status == 0
    is_as_expected = read(path) == saved(FIXED)  # apart, or a failure would print it all
    path.unlink()
    assert is_as_expected


def test_review_formats_point_at_the_line_of_json():
    text = read(write("nb.ipynb", notebook(MARKDOWN, LOG)))
    line = text[: text.index("return torch.log")].count("\n") + 1
    annotation = lint("--output-format", "github").out
    assert f",file=nb.ipynb,line={line}::" in annotation and "nb.ipynb:cell 2:5:12" in annotation
    [result] = json.loads(lint("--output-format", "sarif").out)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["region"]["startLine"] == line
    assert result["message"]["text"].startswith("cell 2:5:12: ")
