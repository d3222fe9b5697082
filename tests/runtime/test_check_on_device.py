import numpy as np
import torch

from fastnan import check_finite


def test_numbers_beside_device_tensors_are_read_on_the_host(sim):
    model = torch.nn.Linear(4, 1).to(sim.DEVICE)
    loss = model(torch.ones(2, 4).to(sim.DEVICE)).sum()
    loss.backward()
    number, before = loss.item(), sim.syncs()
    assert check_finite({"a": loss, "b": np.float64(0), "c": number}, model)
    assert sim.syncs() == before + 1
    assert not check_finite({"a": loss, "b": np.float64("nan")}, model, raise_on_fail=False)
