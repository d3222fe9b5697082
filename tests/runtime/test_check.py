import math

import pytest
import torch
from torch import nn

from fastnan import NonFiniteError, check_finite, reset_report_budget
from tests.runtime.counting import HostReads

NAN = torch.tensor(math.nan)


@pytest.fixture
def model():
    reset_report_budget()
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    model(torch.ones(1, 3)).sum().backward()
    return model


def test_healthy_check_has_one_sync_and_calls_nothing(model, caplog):
    model[0].bias.data[0] = -math.inf  # a mask
    model[0].bias.grad = None
    with HostReads() as reads:
        assert check_finite({"a": torch.ones(()), "b": torch.ones(3)}, model, components=pytest.fail) is True
    assert reads.count == 1 and caplog.messages == []


@pytest.mark.parametrize(
    "loss", [NAN, math.inf, {"fine": 1.0, "broken": NAN}, torch.tensor([1, math.inf, -math.inf]), NAN.half()]
)
def test_nonfinite_losses(loss):
    with pytest.raises(NonFiniteError, match="non-finite loss"):
        check_finite(loss)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_large_is_not_nonfinite(dtype):
    weight = nn.Parameter(torch.full((4,), torch.finfo(dtype).max, dtype=dtype))
    weight.grad = weight.detach().clone()
    assert check_finite(weight, weight)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (lambda model: model, "1.weight"),
        (lambda model: model.named_parameters(), "1.weight"),
        (lambda model: dict(model.named_parameters()), "1.weight"),
        (lambda model: model.parameters(), "parameter 2"),
    ],
)
def test_every_form_of_parameters(model, form, name, caplog):
    model[1].weight.grad = torch.tensor([[math.nan, math.inf]])
    assert check_finite(1.0, form(model), raise_on_fail=False) is False
    assert f"{name}: values 0 NaN, 0 inf; gradient 1 NaN, 1 inf" in caplog.text


def test_nan_parameter_before_any_backward(model):
    model.zero_grad()
    model[0].bias.data[0] = math.nan
    with pytest.raises(NonFiniteError, match=r"(?s)NaN parameter.*0\.bias: values 1 NaN"):
        check_finite(1.0, model)


def test_sparse_gradient():
    table = nn.Embedding(3, 2, sparse=True)
    (table(torch.tensor([1])) * math.inf).sum().backward()
    assert not check_finite(1.0, table, raise_on_fail=False)


def test_components_are_reported_with_their_weights():
    with pytest.raises(NonFiniteError) as caught:
        check_finite(
            NAN, components=lambda: {"pde": (NAN, 0.5), "data": torch.tensor(2.0)}, context="100% sure"
        )
    assert str(caught.value).splitlines()[0] == "non-finite loss in 100% sure"
    assert str(caught.value).splitlines()[2:] == ["  pde = nan (weight 0.5)  <- non-finite", "  data = 2"]


def test_failing_components_do_not_hide_the_report():
    with pytest.raises(NonFiniteError, match=r"(?s)loss = nan.*components failed: KeyError"):
        check_finite(NAN, components=lambda: {}["missing"])


def test_reports_are_budgeted_per_context_and_can_be_reset(model, caplog):
    for context in "aaab":
        check_finite(NAN, context=context, raise_on_fail=False, max_reports=2)
    reset_report_budget("a")
    check_finite(NAN, context="a", raise_on_fail=False, max_reports=2)
    assert ["\n" in message for message in caplog.messages] == [True, True, False, True, True]


@pytest.mark.parametrize("arguments", [("1",), ({"a": None},), (1.0, "weights"), (1.0, 3)])
def test_wrong_arguments(arguments):
    with pytest.raises(TypeError, match="must be"):
        check_finite(*arguments)
