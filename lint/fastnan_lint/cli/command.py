"""What the command does, from parsed arguments to an exit code."""

import os
import sys
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from fastnan_lint.cli.arguments import settings_table
from fastnan_lint.cli.output import about
from fastnan_lint.cli.output.printing import print_report
from fastnan_lint.cli.pool import run_all
from fastnan_lint.findings import Problem, Report, SourceError
from fastnan_lint.project.config import Configuration, read_options
from fastnan_lint.project.discovery import Discovery
from fastnan_lint.sources.files import read_stream, replace_file

if TYPE_CHECKING:
    from fastnan_lint.cli.file_job import Action, Outcome

CLEAN, FINDINGS, ERROR = 0, 1, 2


def run_command(arguments: Namespace) -> int:
    if arguments.version:
        print(f"fastnan-lint {about.version()}")
    elif arguments.list_rules:
        print(about.rule_list(as_json=arguments.output_format == "json"))
    elif arguments.explain is not None:
        print(about.explanation(arguments.explain, as_json=arguments.output_format == "json"))
    else:
        return _lint(arguments)
    return CLEAN


def _action(arguments: Namespace) -> "Action":
    if arguments.diff:
        return "diff"
    if arguments.add_ignores:
        return "add-ignores"
    return "fix" if arguments.fix else "check"


def _lint(arguments: Namespace) -> int:
    configuration = Configuration(read_options(settings_table(arguments), os.getcwd(), "--"))
    discovery = Discovery(configuration, force_exclude=arguments.force_exclude)
    for path in arguments.paths:
        if path != "-":
            discovery.add(path)

    # Only now libcst: it is most of the start-up time, and a mistake in the settings should not wait for it.
    from fastnan_lint.cli.file_job import Job, crashed, run_job

    action = _action(arguments)
    report = Report(problems=discovery.problems)
    jobs = [Job(*target, action, arguments.unsafe_fixes) for target in discovery.targets()]
    with closing(run_all(run_job, jobs, Job.size, crashed)) as outcomes:
        for outcome in outcomes:
            if outcome.change and action != "diff":
                _write(outcome)
            _record(outcome, report)
    reads_input = "-" in arguments.paths
    if reads_input:
        _lint_standard_input(arguments, discovery, report)

    # As a filter, the command keeps standard output for the code.
    is_filter = reads_input and action in ("fix", "add-ignores")
    print_report(report, arguments, sys.stderr if is_filter else sys.stdout)
    if report.problems:
        return ERROR
    return FINDINGS if (report.changes if action == "diff" else report.findings) else CLEAN


def _lint_standard_input(arguments: Namespace, discovery: Discovery, report: Report) -> None:
    from fastnan_lint.cli.file_job import Job, crashed, run_job

    name, action = arguments.stdin_filename or "-", _action(arguments)
    is_filter = action in ("fix", "add-ignores")
    try:
        if sys.stdin is None:
            raise SourceError("cannot be read: standard input is closed")
        data = read_stream(sys.stdin.buffer, name)
    except SourceError as error:
        report.problems.append(Problem(name, str(error)))
        return
    if target := discovery.named_file(name):
        jobs = [Job(*target, action, arguments.unsafe_fixes, data)]
        [outcome] = run_all(run_job, jobs, Job.size, crashed)
        _record(outcome, report)
        data = outcome.change.data if outcome.change else data
    if is_filter:
        import shutil

        sys.stdout.buffer.write(data)
        if not sys.stdin.isatty():
            shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)  # what lay past the size limit


def _write(outcome: "Outcome") -> None:
    """Only this process writes, so a worker that is killed cannot leave half a file."""
    assert outcome.change
    try:
        replace_file(outcome.path, outcome.change.data, outcome.change.stamp)
    except OSError as error:
        outcome.problems.append(Problem(outcome.name, f"cannot be written: {error.strerror}"))
        outcome.change = None


def _record(outcome: "Outcome", report: Report) -> None:
    report.problems += outcome.problems
    report.held_back += outcome.held_back
    report.findings += outcome.change.findings_left if outcome.change else outcome.findings
    if outcome.change:
        report.changes[outcome.name] = outcome.change.count
        report.diffs[outcome.name] = outcome.change.diff
