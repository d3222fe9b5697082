import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from urllib.parse import unquote

import pytest

from tests.lint.command_harness import COMMAND, FIXABLE, LOG, LOG_AND_DIVISION, findings, lint, spawn, write


def on_a_terminal(**environment):
    controller, terminal = pty.openpty()
    subprocess.run(COMMAND, stdout=terminal, env=os.environ | {"TERM": "xterm"} | environment)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(controller, "rb", buffering=0) as stream:  # Linux ends with EIO
        while piece := stream.read(4096):
            shown += piece
    return shown.decode().replace("\r\n", "\n")


def test_a_terminal_gets_the_full_format_in_colour_unless_told_not_to():
    write("a.py", LOG)
    coloured, plain = on_a_terminal(), on_a_terminal(NO_COLOR="1")
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain == lint("--output-format", "full").out


def test_full_shows_the_line_a_caret_the_evidence_and_the_fix():
    write("a.py", "import torch\ndef f(x):\n\t数 = torch.log(x.softmax(1))\n")
    result = lint("--output-format", "full")
    header, _, source, carets, evidence, fix, _ = result.out.splitlines()
    assert header.startswith("a.py:3:6: NAN006 ")
    assert source == "3 |     数 = torch.log(x.softmax(1))"
    assert carets == "  |          " + "^" * len("torch.log(x.softmax(1))")
    assert evidence.startswith("  = evidence: ") and "line 3" in evidence
    assert fix.startswith("  = fix: ") and "log_softmax" in fix and "--fix" in fix
    assert result.err == "1 finding in 1 file.\n1 can be fixed with --fix.\n"


def test_full_shortens_a_very_long_line():
    write("a.py", f"import torch\ndef f(p): return '{'a' * 5000}', torch.log(p), '{'b' * 5000}'\n")
    _, _, source, carets, *_ = lint("--output-format", "full").out.splitlines()
    assert len(source) < 300 and source.index("torch.log") == carets.index("^")


def test_json():
    write("a.py", FIXABLE + LOG)
    first, second = findings()
    assert list(first) == [
        "path",
        "line",
        "column",
        "cell",
        "code",
        "message",
        "fix",
        "fixable",
        "confidence",
    ]
    assert list(first.values())[:5] == ["a.py", 5, 12, None, "NAN006"]
    assert "log_softmax" in first["fix"] and first["fix"] in first["message"]
    assert (first["fixable"], second["fixable"]) == ("safe", "unsafe")


def test_json_stays_json_beside_an_error():
    write("a.py", LOG)
    result = lint("--output-format", "json", "a.py", "absent.py")
    assert result.status == 2 and len(json.loads(result.out)) == 1


def test_github():
    write("a,b%.py", LOG)
    assert lint("--output-format", "github").out.startswith(
        "::error title=fastnan-lint (NAN001),file=a%2Cb%25.py,line=5,col=12,endLine=5,endColumn=24::"
    )


def test_sarif():
    write("my é.py", LOG)
    write("broken.py", "def (")
    log = json.loads(lint("--output-format", "sarif").out)
    [run] = log["runs"]
    [result], [invocation] = run["results"], run["invocations"]
    assert log["version"] == "2.1.0"
    assert result["ruleId"] == "NAN001" == run["tool"]["driver"]["rules"][0]["id"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20%C3%A9.py"},
        "region": {"startLine": 5, "startColumn": 12, "endLine": 5, "endColumn": 24},
    }
    assert invocation["executionSuccessful"] is False
    assert "syntax error" in invocation["toolExecutionNotifications"][0]["message"]["text"]


def test_statistics():
    write("a.py", LOG_AND_DIVISION + "\n\ndef h(y):\n    return y / y.sum()\n")
    result = lint("--statistics")
    assert result.status == 1
    assert [line.split()[:2] for line in result.out.splitlines()] == [["2", "NAN002"], ["1", "NAN001"]]
    rows = json.loads(lint("--statistics", "--output-format", "json").out)
    assert [(row["code"], row["count"]) for row in rows] == [("NAN002", 2), ("NAN001", 1)]


HOSTILE_NAME = "::warning::a\n::stop-commands::x\x1b[31m##[group]\u202e.py"
HOSTILE_CODE = (
    'import torch\nNOTE = """\n::set-output name=a::b\n"""\n'
    "def f(d): return torch.log(d('\x1b]0;title\x07\x9b ##[error]').softmax(1))\n"
)


@pytest.mark.parametrize("style", ["full", "concise", "json", "github", "sarif", "diff"])
def test_paths_and_source_stay_text(style):
    write(HOSTILE_NAME, HOSTILE_CODE)
    write(f"{HOSTILE_NAME}.broken.py", "def (")
    result = lint("--diff") if style == "diff" else lint("--output-format", style)
    shown = result.out + result.err
    assert "stop-commands" in result.out and "stop-commands" in result.err
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|##\[", shown)
    commands = [line for line in shown.split("\n") if line.lstrip().startswith("::")]
    assert [command.split(",")[0] for command in commands] == (
        ["::error title=fastnan-lint (NAN006)"] if style == "github" else []
    )


def test_machine_formats_give_the_exact_path():
    write(HOSTILE_NAME, HOSTILE_CODE)
    assert findings()[0]["path"] == HOSTILE_NAME
    [result] = json.loads(lint("--output-format", "sarif").out)["runs"][0]["results"]
    assert unquote(result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]) == HOSTILE_NAME


def test_an_output_that_cannot_encode_a_name():
    write("数.py", LOG)
    result = spawn(env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.status == 1 and result.out.startswith("\\u6570.py:5:12: NAN001")
