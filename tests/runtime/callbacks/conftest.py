import pytest

from tests.runtime.learners import run_mixed_precision_on_cpu


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """A Learner writes models and logs where it stands."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cpu_amp(monkeypatch):
    run_mixed_precision_on_cpu(monkeypatch)
