"""Programs written after public bug reports get their root cause, and advice that does no harm."""

import pytest
from torch.distributions import Distribution

from tests.runtime.diagnosis import more_reported_bugs, reported_bugs

PROGRAMS = reported_bugs.PROGRAMS | more_reported_bugs.PROGRAMS
MOST_LINES = 8  # the guard adds its headline and its measurements


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # the first torch.compile turns this off
    found = PROGRAMS[name].diagnose()
    assert PROGRAMS[name].faults_in(found) == [], str(found)
    lines = str(found).splitlines()
    assert len(lines) <= MOST_LINES + 2 * len(found.mentions)
    assert found.origin is None or lines[0] == f"root cause: {found.origin}"
