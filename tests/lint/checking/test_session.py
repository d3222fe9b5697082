"""A running notebook, fed one cell at a time."""

import sys

import pytest
from fastnan_lint.checking.selection import Selection
from fastnan_lint.checking.session import Session
from fastnan_lint.findings import SourceError


def started():
    session = Session("notebook", Selection())
    assert session.check(1, "import torch as t\n%matplotlib inline\np = t.softmax(load(), 1)") == []
    return session


def test_a_cell_knows_the_earlier_ones_and_reports_only_what_it_adds():
    session = started()
    (finding,) = session.check(2, "y = 1\nt.log(p)")
    assert (finding.code, finding.start) == ("NAN006", (2, 2, 1))
    assert finding.evidence == "softmax on cell 1, line 3"
    assert session.check(3, "p = p.clamp(min=1e-6)\nt.log(p)") == []


def test_a_cell_that_cannot_be_read_is_forgotten():
    session = started()
    with pytest.raises(SourceError):
        session.check(2, "p = (")
    assert session.check(3, "%%bash\nls") == []
    assert [finding.code for finding in session.check(4, "p.log()")] == ["NAN006"]


def test_the_work_for_a_cell_does_not_grow_with_the_earlier_cells():
    def calls(number):
        cell = f"class A{number}:\n    def forward(self, x):\n        return x / x.norm(dim=1)\n"
        cell += f"v{number} = p.log()"
        events = []
        previous = sys.getprofile()
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert len(session.check(number, cell)) == 2
        finally:
            sys.setprofile(previous)
        return len(events)

    session = started()
    work = [calls(number) for number in range(100, 200)]
    assert work[-1] < 1.05 * work[2]
