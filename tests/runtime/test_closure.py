import pytest
import torch

from fastnan import NonFiniteError, safe_closure


def minimise(start, wrap, objective=lambda x: (x - x.log()).sum(), steps=5, line_search_fn="strong_wolfe"):
    x = torch.full((3,), float(start), requires_grad=True)
    optimizer = torch.optim.LBFGS([x], line_search_fn=line_search_fn)
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append(objective(x))
        losses[-1].backward()
        return losses[-1]

    wrapped = wrap(closure, [x])
    for _ in range(steps):
        optimizer.step(wrapped)
    return x.detach(), torch.stack(losses).detach()


@pytest.mark.parametrize("start", [5, 100])
def test_line_search_backs_off(start):
    x, losses = minimise(start, safe_closure)
    assert losses.isnan().any()
    torch.testing.assert_close(x, torch.ones(3), atol=1e-2, rtol=0)


def test_backs_off_from_a_nan_that_torch_refuses():
    def objective(x):
        return (x + torch.distributions.Normal(x.log(), 1.0, validate_args=True).loc.neg()).sum()

    torch.testing.assert_close(minimise(100, safe_closure, objective)[0], torch.ones(3), atol=1e-2, rtol=0)


def test_healthy_search_is_unchanged():
    def objective(x):
        return (x - 2).pow(4).sum()

    assert torch.equal(
        minimise(5, safe_closure, objective)[1], minimise(5, lambda closure, _: closure, objective)[1]
    )


def test_nonfinite_start_raises():
    with pytest.raises(NonFiniteError, match="starting point"):
        minimise(-1, safe_closure)


def test_without_a_line_search_there_is_no_backing_off():
    with pytest.raises(NonFiniteError, match="strong_wolfe"):
        minimise(100, safe_closure, line_search_fn=None)


def test_exhausted_parameters_are_refused():
    with pytest.raises(ValueError, match="empty"):
        safe_closure(lambda: torch.zeros(()), iter(()))
