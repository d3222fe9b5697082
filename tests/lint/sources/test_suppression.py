import ast

import pytest

from tests.lint.command_harness import (
    FIXABLE,
    LOG,
    LOG_AND_DIVISION,
    cell_sources,
    codes,
    findings,
    lint,
    notebook,
    read,
    write,
)

HEADER = "import torch\n\n\ndef f(p, x):\n"
BOTH = ["NAN001", "NAN002"]


@pytest.mark.parametrize(
    ("comment", "left"),
    [
        ("# fastnan: ignore", []),
        ("#fastnan:ignore because p > 0", []),
        ("# fastnan: ignore[NAN001]", ["NAN002"]),
        ("# fastnan: ignore[NAN002, NAN001]", []),
        ("# type: ignore  # fastnan: ignore [NAN002] x is never 0", ["NAN001"]),
        ("# noqa: NAN001", ["NAN002"]),
        ("# NOQA:E501,NAN002 too long", ["NAN001"]),
        ("# noqa", []),
        ("# noqa: E501", BOTH),
        ("# fastnan: ignore[NAN003]", BOTH),
        ("# fastnan: ignore[]", BOTH),
        ("# fastnan: ignore[NAN001", BOTH),
        ("# fastnan: ignored", BOTH),
        (", '# fastnan: ignore'", BOTH),
    ],
)
def test_comments(comment, left):
    write("a.py", f"{HEADER}    return torch.log(p), x / x.norm()  {comment}\n")
    assert codes() == left


@pytest.mark.parametrize(("line", "left"), [(0, 1), (1, 0), (2, 0), (3, 0), (4, 0), (5, 1)])
def test_any_line_of_the_statement_and_no_other(line, left):
    lines = ["    a = 1", "    b = g(", "        torch.log(p),", "        1,", "    )", "    return b"]
    lines[line] += "  # fastnan: ignore"
    write("a.py", HEADER + "\n".join(lines))
    assert len(codes()) == left


def test_a_header_and_its_block_are_separate():
    write("a.py", f"{HEADER}    if torch.log(p) > 0:  # fastnan: ignore\n        return x / x.norm()\n")
    write("b.py", f"{HEADER}    if torch.log(p) > 0:\n        return x / x.norm()  # fastnan: ignore\n")
    assert codes() == ["NAN002", "NAN001"]


def test_whole_file():
    write("a.py", "# fastnan: ignore-file\n" + LOG_AND_DIVISION)
    write("b.py", LOG_AND_DIVISION + "# fastnan: ignore-file[NAN001]")
    write("c.ipynb", notebook(LOG_AND_DIVISION, "# fastnan: ignore-file[NAN002]"))
    assert codes() == ["NAN002", "NAN001"]


def test_a_silenced_finding_is_not_fixed():
    text = f"{HEADER}    return x.softmax(1).log()  # noqa: NAN006\n"
    write("a.py", text)
    assert lint("--fix", "--unsafe-fixes") == (0, "", "")
    assert read("a.py") == text


@pytest.mark.parametrize(
    "marked",
    [
        "return torch.log(p)<  # fastnan: ignore[NAN001]>",
        "return torch.log(p), x / x.norm()<  # fastnan: ignore[NAN001, NAN002]>\n",
        "return torch.log(p)  # type: ignore<  # fastnan: ignore[NAN001]>\n",
        "return torch.log(p), x / x.norm()  # fastnan: ignore[NAN002<, NAN001>] why\n",
        "return g(\n        torch.log(p),<  # fastnan: ignore[NAN001]>\n    )\n",
        "return torch.log(p) + \\\n        1<  # fastnan: ignore[NAN001]>\n",
        "return torch.log(p), '''a\nb'''<  # fastnan: ignore[NAN001]>\n",
        "return f'''{torch.log(p)\n}\n'''<  # fastnan: ignore[NAN001]>\n",
        "return torch.log(p)<  # fastnan: ignore[NAN001]>\r\n",
    ],
)
def test_add_ignores(marked):
    """What the command must add stands between < and >."""
    start, end = marked.index("<"), marked.index(">")
    before = f"{HEADER}    {marked[:start]}{marked[end + 1 :]}"
    write("a.py", before)
    assert lint("--add-ignores").status == 0
    assert read("a.py") == f"{HEADER}    {marked.replace('<', '').replace('>', '')}"
    assert ast.dump(ast.parse(read("a.py"))) == ast.dump(ast.parse(before))
    assert lint() == lint("--add-ignores") == (0, "", "")


def test_add_ignores_in_a_notebook():
    write("nb.ipynb", notebook(LOG, "!ls\n%time y = torch.log(model(x).relu())"))
    assert lint("--add-ignores") == (0, "", "Silenced 2 findings in 1 file.\n")
    assert (
        cell_sources("nb.ipynb")[1] == "!ls\n%time y = torch.log(model(x).relu())  # fastnan: ignore[NAN001]"
    )
    assert codes() == []


def test_ignore_cell_silences_its_own_cell_and_later_ones_still_know_it():
    silenced = "import torch\np = model(x).softmax(1)\np.log()\n# fastnan: ignore-cell"
    write("nb.ipynb", notebook(silenced, "p.log()", "# fastnan: ignore-cell[NAN001]\n" + LOG_AND_DIVISION))
    assert [(found["cell"], found["code"]) for found in findings()] == [(2, "NAN006"), (3, "NAN002")]


@pytest.mark.parametrize(
    "cell",
    [
        "# fastnan: ignore-cell\ndef (",
        "x = ___ ___  # fastnan: ignore-cell for the reader to fill in",
        "s = '''never closed\n# fastnan: ignore-cell",
        "%%time\n#fastnan:ignore-cell\n" + "(" * 201,
    ],
    ids=["first line", "with a reason", "in an open string", "too deep"],
)
def test_ignore_cell_silences_a_cell_that_does_not_parse(cell):
    write("nb.ipynb", notebook(cell, FIXABLE))
    assert lint("--fix", "--report-unused-ignores") == (0, "", "Fixed 1 finding in 1 file.\n")
    write("nb.ipynb", notebook(cell.replace("ignore-cell", "ignore"), "# fastnan: ignore-cell"))
    assert lint().status == 2


def test_only_a_comment_without_codes_silences_an_error():
    write("a.py", "# fastnan: ignore-file\nprint 'a'")
    write("b.ipynb", notebook("def (", "# fastnan: ignore-file"))
    assert lint() == (0, "", "")
    write("c.ipynb", notebook("def (  # fastnan: ignore-cell[NAN001]", "# fastnan: ignore-file[NAN001]"))
    assert lint().err.startswith("c.ipynb:cell 1:")


def test_in_a_script_a_cell_lies_between_percent_marks():
    first, second, third = (LOG.replace("f(", f"{name}(") for name in "fgh")
    write("a.py", f"{first}# %% ../nbs/a.ipynb 2\n{second}# fastnan: ignore-cell\n#%%\n{third}")
    assert [found["line"] for found in findings()] == [5, 18]
    write("a.py", "# %%\n# fastnan: ignore-cell\n# %%\ndef (")
    assert lint().status == 2
