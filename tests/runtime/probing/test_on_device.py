"""On an accelerator that has no float64, and refuses to mix devices."""

import pytest
import torch

from fastnan import probe
from fastnan.tensors.nested import map_tensors, tensors_in
from tests.runtime.probing.losses import LOSSES
from tests.runtime.probing.support import segmentation

STEPS = ["raw_std", "arcface", "end_point_error", "negative_in_a_corner", "detection", "void_pixels"]


@pytest.mark.parametrize("name", ["dice", *STEPS])
def test_the_findings_are_those_of_the_cpu(sim, name):
    model, step, batch = segmentation() if name == "dice" else LOSSES[name][0](mended=False)
    (expected,) = probe(model, step, batch)
    model, batch = model.to(sim.DEVICE), map_tensors(lambda tensor: tensor.to(sim.DEVICE), batch)
    state = torch.get_rng_state()
    report = probe(model, step, batch)
    (finding,) = report
    assert (finding.edge, finding.reproduce().line) == (expected.edge, expected.diagnosis.line)
    assert not report.rejected and torch.equal(state, torch.get_rng_state())
    assert {t.device for t in (*tensors_in(finding.batch), *model.parameters())} == {torch.device(sim.DEVICE)}
