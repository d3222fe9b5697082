"""The shared failing cases, from their good batch alone."""

import pytest

from fastnan import probe
from tests.runtime import cases

# Their bad batch has a negative number where the good one has none, which probe never tries.
IMPLAUSIBLE = {"graph_negative_degree", "inplace_log_mutates_batch"}


def probed(name):
    model, loss_func, good, *_ = cases.load(name).build()
    return probe(model, lambda model, batch: loss_func(model(*batch[:-1]), batch[-1]), good)


@pytest.mark.parametrize("name", cases.FAILING)
def test_the_culprit_is_named_and_every_finding_reproduces(name):
    report, culprit = probed(name), cases.culprit_line(cases.load(name))
    lines = [finding.diagnosis.line for finding in report]
    if culprit is None or name in IMPLAUSIBLE:
        assert not report, report
    else:
        assert lines.count(culprit) == 1, report
    assert [finding.reproduce() for finding in report] == [finding.diagnosis for finding in report]


@pytest.mark.parametrize("name", sorted(set(cases.HEALTHY) - {"sparse_embedding"}))
def test_intended_infinities_are_no_finding(name):
    assert not (report := probed(name)), report


def test_max_pooling_over_nothing_but_padding():
    (finding,) = probed("sparse_embedding")
    assert "amax" in finding.diagnosis.source and (finding.batch[0] == 0).all(1).sum() == 1
