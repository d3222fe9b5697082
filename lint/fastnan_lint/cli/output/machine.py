"""The formats for programs: JSON, GitHub's annotations and SARIF 2.1.0."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from fastnan_lint.cli.output.about import version
from fastnan_lint.cli.output.escaping import inert_json, printable
from fastnan_lint.cli.output.text import problem_line, with_confidence
from fastnan_lint.findings import Finding, Problem
from fastnan_lint.rules import RULES


def as_json(findings: Sequence[Finding]) -> str:
    return inert_json(
        [
            {
                "path": finding.path,
                "line": finding.start.line,
                "column": finding.start.column,
                "cell": finding.start.cell,
                "code": finding.code,
                "message": finding.message,
                "fix": finding.advice,
                "fixable": finding.fixable,
                "confidence": finding.confidence.label,
            }
            for finding in findings
        ]
    )


def _message_with_cell(finding: Finding) -> str:
    """Review tools point at a notebook's JSON, so the message has to name the cell."""
    cell, line, column = finding.start
    return ("" if cell is None else f"cell {cell}:{line}:{column}: ") + with_confidence(finding)


def _github_data(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _github_property(text: str) -> str:
    return _github_data(text).replace(":", "%3A").replace(",", "%2C")


def github_annotation(finding: Finding) -> str:
    properties: dict[str, object] = {"title": f"fastnan-lint ({finding.code})", "file": finding.path}
    properties["line"] = finding.in_file.start.line
    if finding.start.cell is None:
        properties |= {"col": finding.start.column, "endLine": finding.end.line}
        if finding.end.line == finding.start.line:  # GitHub takes an end column only within one line
            properties["endColumn"] = finding.end.column
    listed = ",".join(f"{key}={_github_property(str(value))}" for key, value in properties.items())
    # The log shows only the message, so it repeats the file.
    place = "" if finding.start.cell else f"{finding.start.line}:{finding.start.column}: "
    message = f"{finding.path}:{place}{_message_with_cell(finding)}"
    return f"::error {listed}::{_github_data(f'{finding.code} {message}')}"


def _artifact(path: str) -> dict[str, str]:
    return {"uri": Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))}


def _sarif_text(text: str) -> dict[str, str]:
    # In a SARIF message, `[text](target)` is a link.
    return {"text": text.replace("[", r"\[").replace("]", r"\]") if "](" in text else text}


def _sarif_result(finding: Finding) -> dict[str, object]:
    region = {"startLine": finding.in_file.start.line}
    if finding.start.cell is None:
        start, end = finding.start, finding.end
        region |= {"startColumn": start.column, "endLine": end.line, "endColumn": end.column}
    return {
        "ruleId": finding.code,
        "level": "warning",
        "properties": {"confidence": finding.confidence.label},
        "message": _sarif_text(_message_with_cell(finding)),
        "locations": [{"physicalLocation": {"artifactLocation": _artifact(finding.path), "region": region}}],
    }


def as_sarif(findings: Sequence[Finding], problems: Sequence[Problem]) -> str:
    rules = [
        {
            "id": code,
            "name": rule.name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": rule.explanation},
            "help": {"text": f"{rule.explanation}\n\nBad:\n{rule.bad}\n\nGood:\n{rule.good}"},
        }
        for code, rule in sorted(RULES.items())
    ]
    notifications = [
        {
            "level": "error",
            "message": _sarif_text(problem_line(problem)),
            "locations": [{"physicalLocation": {"artifactLocation": _artifact(problem.path)}}],
        }
        for problem in problems
    ]
    run = {
        "tool": {"driver": {"name": "fastnan-lint", "version": version(), "rules": rules}},
        "invocations": [{"executionSuccessful": not problems, "toolExecutionNotifications": notifications}],
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(finding) for finding in findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return inert_json({"$schema": schema, "version": "2.1.0", "runs": [run]})
