"""Confidence: choosing the least, and finding it in every output."""

import json

import pytest

from tests.lint.command_harness import FIXABLE, LOG, STRICT_ONLY, findings, lint, write

UNKNOWN = "import torch\n\n\ndef f(x, y):\n    return x.abs() / y\n"


def levels(*arguments):
    return [found["confidence"] for found in findings(*arguments)]


@pytest.fixture(autouse=True)
def files(scratch_project):
    write("a.py", FIXABLE)
    write("b.py", UNKNOWN)


def test_the_flag_sets_the_least():
    assert levels() == levels("--confidence", "medium") == ["high"]
    assert levels("--confidence", "low") == levels("--strict") == ["high", "low"]
    assert levels("--confidence", "high") == ["high"]
    write("c.py", LOG)
    assert levels() == ["high", "medium"] and levels("--confidence", "high") == ["high"]


def test_a_flag_overrides_the_key():
    write("pyproject.toml", '[tool.fastnan]\nconfidence = "low"\n')
    assert len(levels()) == 2
    assert len(levels("--no-strict")) == len(levels("--confidence", "medium")) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--confidence", "sure"], "high, medium or low"), (["--strict", "--confidence=high"], "contradicts")],
)
def test_a_wrong_level_is_an_error(arguments, cause):
    result = lint(*arguments)
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize("style", ["full", "concise", "github"])
def test_text_formats_show_it(style):
    assert lint("b.py", "--strict", "--output-format", style).out.splitlines()[0].endswith(" [low]")


def test_sarif_shows_it():
    (result,) = json.loads(lint("b.py", "--strict", "--output-format", "sarif").out)["runs"][0]["results"]
    assert result["properties"]["confidence"] == "low"


def test_the_summary_counts_what_was_held_back_and_not_what_was_silenced():
    write("c.py", UNKNOWN.replace("/ y", "/ y  # fastnan: ignore"))
    write("d.py", STRICT_ONLY)
    assert "2 of lower confidence held back" in lint("--output-format", "full").err
    assert "1 of lower confidence" in lint("--output-format", "full", "--ignore", "NAN002").err
    assert "held back" not in lint("--output-format", "full", "--strict").err
