import json

import pytest

from tests.lint.command_harness import LOG, STRICT_ONLY, codes, findings, lint, notebook, write

FLAG = "--report-unused-ignores"


def commented(source, comment):
    return f"{source.rstrip()}  {comment}\n"


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ("# fastnan: ignore", "the statement has no finding; remove it"),
        ("# fastnan: ignore[NAN001] why", "the statement has no NAN001; remove it"),
        ("# fastnan: ignore[]", "the statement has no finding; remove it"),
        ("# noqa: E501, NAN002", "the statement has no NAN002; remove NAN002 from it"),
        ("# fastnan: ignore-cell", "the cell has no finding; remove it"),
        ("# fastnan: ignore-file[NAN001,NAN002]", "the file has no NAN001, NAN002; remove it"),
    ],
)
@pytest.mark.parametrize("code", ["x = 1", "x = 1 / 2"], ids=["screened out", "analysed"])
def test_a_comment_that_silences_nothing(code, comment, message):
    write("a.py", commented(code, comment))
    assert codes() == []
    [found] = findings(FLAG)
    assert (found["code"], found["line"], found["column"]) == ("NAN100", 1, len(code) + 3)
    assert found["message"] == f"unused suppression: {message}"


def test_only_the_stale_code_of_a_list_is_named():
    write("a.py", commented(LOG, "# fastnan: ignore[NAN001, NAN002]"))
    assert findings(FLAG)[0]["fix"] == "remove NAN002 from it"


def test_what_is_not_stale():
    write("others.py", "import a  # noqa\nimport b  # noqa: F401, ANN001\ns = '# fastnan: ignore'\n")
    write("low.py", commented(STRICT_ONLY, "# fastnan: ignore[NAN017]"))
    write("twice.py", "# fastnan: ignore-file\n" + commented(LOG, "# noqa: NAN001"))
    write("later.ipynb", notebook(LOG, "# fastnan: ignore-file[NAN001]"))
    assert lint(FLAG) == lint(FLAG, "--select", "NAN005", "--confidence", "high") == (0, "", "")


def test_a_notebook_with_an_error_is_not_judged():
    write("nb.ipynb", notebook("p = model(x).softmax(1", "p.log()  # fastnan: ignore"))
    assert lint(FLAG)[:2] == (2, "")


def test_the_setting_and_every_format():
    write("pyproject.toml", "[tool.fastnan]\nreport-unused-ignores = true\n")
    write("nb.ipynb", notebook("!ls", "%time x = 1  # fastnan: ignore"))
    assert lint().out.startswith("nb.ipynb:cell 2:1:14: NAN100 ")
    assert lint("--statistics").out == "1  NAN100  unused-ignore\n"
    [run] = json.loads(lint("--output-format", "sarif").out)["runs"]
    assert run["results"][0]["ruleId"] == run["tool"]["driver"]["rules"][-1]["id"] == "NAN100"
    assert FLAG in lint("--explain", "NAN100").out
    assert codes("--no-report-unused-ignores") == []


@pytest.mark.parametrize(
    ("comment", "unknown"),
    [
        ("# fastnan: ignore[NAN01]", "NAN01"),
        ("# fastnan: ignore-file[E501]", "E501"),
        ("# noqa: E501,NAN999", "NAN999"),
    ],
)
def test_an_unknown_code_gets_a_warning_and_fails_nothing(comment, unknown):
    write("a.py", commented("x = 1", comment))
    warning = f"a.py:1:8: warning: unknown rule code '{unknown}' in a suppression; see --list-rules\n"
    assert lint() == (0, "", warning)
