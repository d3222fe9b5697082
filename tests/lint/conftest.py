import os
import re

import pytest


@pytest.fixture(autouse=True)
def scratch_project(tmp_path, monkeypatch):
    """Every test starts in an empty folder of its own, and without the user's settings for git."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path.with_name(f"{tmp_path.name}-settings")))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The linter needs no torch, so its tests also run without: all but those that take torch as judge."""
    report = yield
    if report.failed and (missing := re.search(r"No module named '(torch|numpy)'", report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"needs {missing[1]}")
    return report
