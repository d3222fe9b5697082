import os

import pytest


@pytest.fixture(autouse=True)
def scratch_project(tmp_path, monkeypatch):
    """Every test starts in an empty folder of its own, and without the user's settings for git."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path.with_name(f"{tmp_path.name}-settings")))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NO_COLOR", raising=False)
