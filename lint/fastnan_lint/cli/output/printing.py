"""Printing a report: results to the given stream; errors and remarks to standard error."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import TextIO

from fastnan_lint.cli.output import about, text
from fastnan_lint.findings import Finding, Place, Problem, Report


def _order(path: str, place: Place | None) -> tuple[str, int, int, int]:
    cell, line, column = place or (0, 0, 0)
    return path, cell or 0, line, column


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def print_report(report: Report, arguments: Namespace, stream: TextIO) -> None:
    findings = sorted(report.findings, key=lambda finding: _order(finding.path, finding.start))
    problems = sorted(report.problems, key=lambda problem: _order(problem.path, problem.place))
    style = arguments.output_format or ("full" if stream.isatty() else "concise")
    if arguments.diff:
        _print_patch("".join(diff for _, diff in sorted(report.diffs.items())), stream)
    elif arguments.statistics:
        stream.writelines(f"{line}\n" for line in about.statistics(findings, as_json=style == "json"))
    else:
        stream.writelines(
            f"{line}\n" for line in _formatted(findings, problems, style, _wants_colour(stream))
        )
    stream.flush()

    remarks = [text.problem_line(problem) for problem in problems]
    if report.changes:
        verb = "Would fix" if arguments.diff else "Silenced" if arguments.add_ignores else "Fixed"
        count, files = sum(report.changes.values()), len(report.changes)
        remarks.append(f"{verb} {text.counted(count, 'finding')} in {text.counted(files, 'file')}.")
    if style == "full" and not arguments.diff and (findings or not remarks):
        remarks += text.summary(findings, report.held_back)
    sys.stderr.writelines(f"{remark}\n" for remark in remarks)


def _formatted(findings: list[Finding], problems: list[Problem], style: str, colour: bool) -> Iterable[str]:
    if style in ("full", "concise"):
        describe = text.full if style == "full" else text.concise
        return (describe(finding, colour) for finding in findings)
    from fastnan_lint.cli.output import machine

    if style == "github":
        return map(machine.github_annotation, findings)
    return [machine.as_json(findings) if style == "json" else machine.as_sarif(findings, problems)]


def _print_patch(patch: str, stream: TextIO) -> None:
    if stream.isatty() or not hasattr(stream, "buffer"):
        stream.write(patch)
    else:  # a patch applies only if it holds the file's own bytes
        stream.buffer.write(patch.encode(errors="surrogateescape"))
