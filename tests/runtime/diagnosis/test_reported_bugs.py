"""Programs written after public bug reports get their root cause, and advice that does no harm."""

import pytest

from tests.runtime.diagnosis import reported_bugs

PROGRAMS = reported_bugs.PROGRAMS
MOST_LINES = 8  # the guard adds its headline and its measurements


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    found = PROGRAMS[name].diagnose()
    assert PROGRAMS[name].faults_in(found) == [], str(found)
    lines = str(found).splitlines()
    assert len(lines) <= MOST_LINES + 2 * len(found.mentions)
    assert found.origin is None or lines[0] == f"root cause: {found.origin}"
