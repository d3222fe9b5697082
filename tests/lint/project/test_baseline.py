"""Baselines, through the command."""

import errno
import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from tests.lint.command_harness import (
    CLEAN,
    COMMAND,
    FIXABLE,
    FIXED,
    LOG,
    LOG_AND_DIVISION,
    STRICT_ONLY,
    codes,
    findings,
    lint,
    notebook,
    paths,
    places,
    read,
    spawn,
    write,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def configured(scratch_project):
    write("pyproject.toml", '[tool.fastnan]\nbaseline = "known.json"\n')


def record(*arguments):
    result = lint("--write-baseline", *arguments)
    assert (result.status, result.out) == (0, ""), result.err


def listed(field="path", name="known.json"):
    return [entry[field] for entry in json.loads(read(name))["findings"]]


def function(name, *lines):
    return f"def {name}(p, q):\n" + "".join(f"    {line}\n" for line in lines)


def test_known_findings_are_hidden_and_new_ones_are_not():
    write("a.py", LOG)
    assert lint("--write-baseline") == (0, "", "known.json now lists 1 finding.\n")
    assert lint() == (0, "", "") and read("a.py") == LOG
    write("a.py", LOG_AND_DIVISION)
    write("b.py", LOG)
    assert [(found["path"], found["code"]) for found in findings()] == [
        ("a.py", "NAN002"),
        ("b.py", "NAN001"),
    ]
    assert len(codes("--no-baseline")) == 3


def test_the_summary_counts_hidden_findings_and_outdated_entries():
    write("a.py", LOG_AND_DIVISION)
    record()
    write("a.py", LOG)
    summary = lint("--output-format", "full").err
    assert "1 hidden by the baseline" in summary and "1 in the baseline no longer found" in summary
    record()
    assert listed("code") == ["NAN001"]


BY_HAND = r"""
def by_hand(p, d):
    a = torch . log( (p) [ 0 ] ,  # why
        )
    p /= \
        (p.norm(dim = -1 , keepdim = True))
    if (torch.log(d(u'it\'s' "é", f'{p!r:>{a}}', 1E-3, 0XA, 1., .5).softmax(1,)) > 0): b = d(p).relu().log();
    return (torch.log(d(p[1:, (0)], lambda : 1).sigmoid()), 1)
"""


@pytest.mark.parametrize("style", ["line-length = 20", "line-length = 320", "format.quote-style = 'single'"])
def test_entries_survive_a_formatter_and_are_written_the_same(style):
    before = (FIXTURES / "risky.py").read_text() + BY_HAND
    write("a.py", before)
    record("--strict")
    written = read("known.json")
    assert listed("scope").count("by_hand") == 5 and len(listed()) > 40
    subprocess.run(
        [sys.executable, "-m", "ruff", "format", "--isolated", "--config", style, "a.py"], check=True
    )
    assert read("a.py") != before and codes("--strict") == []
    record("--strict")
    assert read("known.json") == written


@pytest.mark.parametrize(
    ("after", "reported_lines"),
    [
        ("\n\n# moved\n" + function("f", "b = 1", "a = torch.log(p)"), []),
        (function("renamed", "if q:", "    a = torch.log(p)"), []),
        (function("f", "edited = 2 * torch.log(p)"), []),
        (function("f", "a = torch.log(q)"), [3]),
        (function("other", "b = torch.log(p)"), [3]),
        (function("f", "a = torch.log(p)", "a = torch.log(p)"), [4]),
        (function("f", "b = torch.log(p)", "a = torch.log(p)"), [3]),
        (function("copy", "a = torch.log(p)") + function("f", "a = torch.log(p)"), [3]),
    ],
    ids=["moved", "renamed", "edited", "new operand", "new", "duplicate", "new above", "copy above"],
)
def test_which_finding_is_the_known_one(after, reported_lines):
    write("a.py", "import torch\n" + function("f", "a = torch.log(p)"))
    record()
    write("a.py", "import torch\n" + after)
    assert [line for _, line, _ in places()] == reported_lines


def test_each_duplicate_has_an_entry():
    write("a.py", "import torch\n" + function("f", *["a = torch.log(p)"] * 2))
    record()
    assert (len(listed()), codes()) == (2, [])


def test_entries_survive_moved_cells_and_another_message():
    write("nb.ipynb", notebook("import torch", "p = model(x).relu()", "%time y = p.log()"))
    record()
    [before] = findings("--no-baseline")
    write("nb.ipynb", notebook("!ls", "import torch", "", "p = model(x).relu()\ny = p.log()"))
    assert findings("--no-baseline")[0]["message"] != before["message"]
    assert codes() == []


def test_a_hidden_finding_is_neither_fixed_nor_commented():
    write("a.py", FIXABLE)
    record()
    write("a.py", FIXABLE + FIXABLE.replace("f(", "g("))
    assert lint("--fix").status == lint("--add-ignores").status == 0
    assert read("a.py") == FIXABLE + FIXED.replace("f(", "g(")


def test_paths_do_not_depend_on_where_the_project_is_or_the_command_runs(monkeypatch, tmp_path):
    write("one/src/a.py", LOG)
    monkeypatch.chdir("one/src")
    record("--baseline", "../ci/known.json", tmp_path / "one/src/a.py")
    monkeypatch.chdir(tmp_path)
    assert listed(name="one/ci/known.json") == ["../src/a.py"]
    os.rename("one", "two")
    os.symlink("two", "link")
    assert paths("--baseline", "two/ci/known.json") == paths("--baseline", "link/ci/known.json", "two") == []
    piped = spawn("--baseline", "two/ci/known.json", "--stdin-filename", "link/src/a.py", stdin=LOG.encode())
    assert piped == (0, "", "")


def test_paths_do_not_depend_on_the_platform():
    path = write(unicodedata.normalize("NFD", "src/é.py"), LOG)
    record()
    assert listed() == ["src/é.py"]
    path.rename("src/é.py")
    write("known.json", read("known.json").replace("src/", r"src\\"))
    assert paths() == []
    write("à.py", LOG)
    write("pyproject.toml", read("pyproject.toml") + 'exclude = ["à.py"]')
    assert spawn(env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}) == (0, "", "")


def test_each_project_has_its_own_baseline(monkeypatch):
    write("inner/pyproject.toml", '[tool.fastnan]\nbaseline = "own.json"\n')
    write("inner/deep/a.py", LOG)
    write("b.py", LOG)
    record()
    assert (listed(), listed(name="inner/own.json")) == (["b.py"], ["deep/a.py"])
    monkeypatch.chdir("inner/deep")
    assert paths() == []


def test_a_run_on_some_files_or_rules_loses_nothing():
    write("a.py", LOG_AND_DIVISION)
    write("sub/b.py", STRICT_ONLY)
    record("--strict")
    written = read("known.json")
    for some in (["a.py"], ["sub"], ["--select", "NAN001"], ["--confidence", "high"], ["--exclude", "*.py"]):
        assert codes(*some) == []
        record(*some)
        assert read("known.json") == written


def test_a_file_or_cell_with_an_error_keeps_its_entries():
    write("a.py", LOG)
    write("nb.ipynb", notebook(LOG))
    record()
    write("a.py", LOG + "(")
    write("nb.ipynb", notebook(LOG + "(", FIXABLE))
    assert lint("--write-baseline").status == 2
    assert listed("code") == ["NAN001", "NAN001", "NAN006"]


def test_a_deleted_file_is_dropped_when_its_folder_is_searched():
    write("a.py", LOG)
    write("sub/b.py", LOG)
    record()
    shutil.rmtree("sub")
    record("a.py")
    assert listed() == ["a.py", "sub/b.py"]
    os.remove("a.py")
    record()
    assert listed() == [] and lint() == (0, "", "")


def test_runs_that_write_at_once_lose_nothing():
    names = [str(write(f"m{number}.py", LOG)) for number in range(4)]
    runs = [subprocess.Popen([*COMMAND, "--write-baseline", "-q", name]) for name in names]
    assert [run.wait() for run in runs] == [0] * 4
    assert listed() == names


def test_a_new_finding_is_one_line_of_a_diff():
    write("z.py", LOG)
    write("a.py", LOG)
    record()
    before = read("known.json").splitlines()
    write("a.py", "\n" + LOG_AND_DIVISION)
    record()
    after = read("known.json").splitlines()
    assert "NAN002" in after.pop(4) and after == before


def test_a_full_disk_leaves_the_baseline_as_it_was(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("known.json", "")  # as `touch` leaves it
    record()
    written = read("known.json")
    write("a.py", LOG)
    monkeypatch.setattr(os, "fsync", fail)
    assert "cannot be written: No space left" in lint("--write-baseline").err
    assert lint("--write-baseline", "--baseline", "new.json").status == 2
    assert read("known.json") == written and sorted(os.listdir()) == ["a.py", "known.json", "pyproject.toml"]


VERSION_1 = (FIXTURES / "baseline_v1.json").read_text()
VERSION_1_SOURCE = """import torch


class Loss:
    def forward(self, x, mask):
        a = torch.log(x.softmax(1))
        a = torch.log(x.softmax(1))
        return a.sum() / mask.sum()
"""
SAVED_AS = {
    "as written": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": lambda text: json.dumps(
        json.loads(text), indent="\t", sort_keys=True, ensure_ascii=False
    ).encode(),
    "one line": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_version_1_is_read_however_it_was_saved(save):
    write("src/é.py", VERSION_1_SOURCE)
    write("nb.ipynb", notebook(FIXABLE))
    path = write("known.json", save(VERSION_1))
    assert (len(codes("--no-baseline")), codes()) == (4, [])
    record()
    assert path.read_bytes() == save(VERSION_1)
    write("src/é.py", VERSION_1_SOURCE.replace("Loss", "Renamed"))  # now only the checksums tell
    assert codes() == []


def test_the_spelling_of_another_python_and_the_rules_of_a_later_release():
    write("src/é.py", VERSION_1_SOURCE)
    write("known.json", VERSION_1.replace("x.softmax(1)", "(x).softmax( 1 )").replace("NAN002", "NAN099"))
    assert codes() == ["NAN002"]
    record("src")
    assert listed("code") == ["NAN006", "NAN002", "NAN006", "NAN006", "NAN099"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VERSION_1[:200], "damaged baseline: invalid JSON on line 5"),
        (
            VERSION_1.replace("    {", "<<<<<<< HEAD\n    {", 1),
            "damaged baseline: a merge conflict on line 4",
        ),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2, and this release reads 1; upgrade"),
        (VERSION_1.replace('"version": 1', '"version": true'), "not a baseline"),
        (VERSION_1.replace('"version": 1', '"version": 1, "findings": []'), '"findings" is given twice'),
        (VERSION_1.replace('"NAN002"', "2"), 'finding 2 has no text for "code"'),
        (VERSION_1.replace('"code"', '"note": "", "code"'), 'finding 1 has the unknown field "note"'),
        (VERSION_1.encode("utf-16"), "saved as UTF-16"),
        ('{"version": 1, "findings": [null]}', "finding 1 is not an object"),
        ('{"version": 1}', "not a baseline"),
        ("[]", "not a baseline"),
        ("\n", "the file is empty"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_damaged_baseline_gets_one_line_and_is_not_overwritten(content, message):
    write("a.py", CLEAN)
    before = write("known.json", content).read_bytes()
    for result in (lint(), lint("--write-baseline")):
        assert (result.status, result.out) == (2, "")
        assert "known.json: " in result.err and message in result.err and result.err.count("\n") == 1
    assert Path("known.json").read_bytes() == before
