"""A diagnosis changes nothing, and works wherever it is called."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastnan.diagnosis import diagnose, fails, investigate
from tests.runtime.diagnosis.support import Net, data, marked_line, mse_step


def magnitude(net, x):
    return net.fc(x).square().sqrt()  # culprit


def checkpointed(net, x):
    return checkpoint(magnitude, net, net.fc(x), use_reentrant=True)


def restless(net, x):
    """Change every kind of state that a forward pass can."""
    noise = torch.rand(()) + random.random() + np.random.rand() + net.rng.random()
    net.state = net.state + torch.rand((), generator=net.generator) + noise
    net.calls += 1
    net.fc.weight.data.mul_(1.01)
    net.norm.weight.data = net.norm.weight.data * 0.99
    x.mul_(2)
    return magnitude(net, x) + net.norm(x) * net.state


def restless_net():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    generators = {"generator": torch.Generator().manual_seed(0), "rng": np.random.default_rng(0)}
    return Net(restless, norm=nn.BatchNorm1d(4), state=torch.zeros(()), calls=0, **generators)


def test_training_goes_on_bit_identically():
    def train(diagnosing):
        model = restless_net()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            good, bad = data(), data(zero=[1])
            mse_step(model, good).backward()
            if diagnosing:
                assert diagnose(model, mse_step, bad).rows == (1,)
                assert fails(model, mse_step, bad)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), model.state, model.calls

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_the_batch_and_state_outside_the_model_are_kept():
    total, batch = torch.zeros(()), data(zero=[1])
    before = copy.deepcopy(batch)

    def step(model, batch):
        total.add_(1)
        return mse_step(model, batch)

    assert diagnose(restless_net(), step, batch).rows == (1,)
    assert total == 0
    torch.testing.assert_close(batch, before, rtol=0, atol=0)


@pytest.mark.parametrize("forward", [magnitude, checkpointed])
def test_gradients_and_their_hooks_are_left_alone(forward):
    model, fired = Net(forward, spare=nn.Linear(1, 1)), []
    weight = model.fc.weight
    pending = weight.grad = torch.ones(4, 4)
    weight.register_post_accumulate_grad_hook(fired.append)
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda *grads: fired.append(grads))
    found = diagnose(model, mse_step, data(zero=[1]))
    assert (found.line, found.module) == (marked_line(magnitude), "")
    assert not fired
    assert model.fc.weight is weight and weight.grad is pending and pending.eq(1).all()
    assert model.spare.weight.grad is None
    mse_step(model, data()).backward()
    assert fired


@pytest.mark.parametrize("forward", [magnitude, checkpointed])
def test_a_hook_that_cleans_the_gradient_counts(forward):
    model = Net(forward)
    model.fc.weight.register_hook(torch.nan_to_num)
    assert diagnose(model, mse_step, data(zero=[1])) is None


def test_a_graph_that_is_waiting_for_backward_survives():
    model = Net(checkpointed)
    loss = mse_step(model, data())
    assert diagnose(model, mse_step, data(zero=[1])).rows == (1,)
    loss.backward()
    assert model.fc.weight.grad.isfinite().all()


@pytest.mark.parametrize("flags", [(False, True), (False, False), (True, True), (True, False)])
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_both_anomaly_flags_are_put_back(flags):
    with torch.autograd.set_detect_anomaly(*flags):
        assert diagnose(Net(magnitude), mse_step, data(zero=[1])).line == marked_line(magnitude)
        assert (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()) == flags


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(context):
    model = Net(lambda net, x: magnitude(net, x) + net.norm(x), norm=nn.BatchNorm1d(4))
    with context():
        assert diagnose(model, mse_step, data(zero=[1])).rows == (1,)
        assert not torch.is_grad_enabled()


def test_ambient_autocast_is_used():
    model, (x, y) = nn.Linear(4, 4), data()
    x[2] = 1e5
    assert diagnose(model, mse_step, (x, y)) is None
    with torch.autocast("cpu", torch.float16):
        found = diagnose(model, mse_step, (x, y))
        assert torch.is_autocast_enabled("cpu")
    assert (found.rule, found.rows) == ("NAN014", (2,))


@pytest.mark.parametrize("error", [KeyError("typo"), torch.OutOfMemoryError("full"), KeyboardInterrupt()])
def test_other_errors_propagate_after_the_state_is_restored(error):
    def step(model, batch):
        mse_step(model, batch)
        raise error

    model, batch = restless_net(), data(zero=[1])
    before, random_before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for function in (diagnose, fails):
        with pytest.raises(type(error)):
            function(model, step, batch)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls == 0 and torch.equal(torch.get_rng_state(), random_before)


def test_a_lazy_model_is_diagnosed():
    model = Net(lambda net, x: magnitude(net, net.lazy(x)), lazy=nn.LazyLinear(4, bias=False))
    assert diagnose(model, mse_step, data(zero=[1])).line == marked_line(magnitude)


def test_further_modules_are_restored_and_blamed():
    loss_module = Net(lambda net, pred: net.norm(pred).mean() * net.weight, norm=nn.BatchNorm1d(4))
    loss_module.weight = nn.Parameter(torch.tensor(torch.nan))
    found = investigate(nn.Linear(4, 4), lambda m, b: loss_module(m(b[0])), data(), also=[loss_module])
    assert (found.phase, found.tensor) == ("parameter", "Net.weight")
    assert loss_module.norm.num_batches_tracked == 0


def test_a_failure_that_does_not_come_back_gives_none():
    factors = iter([torch.nan])
    assert diagnose(nn.Linear(4, 4), lambda m, b: mse_step(m, b) * next(factors, 1.0), data()) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda():
    model = Net(lambda net, x: magnitude(net, x) + nn.functional.dropout(x)).cuda()
    batch, before = [tensor.cuda() for tensor in data(zero=[1])], torch.cuda.get_rng_state()
    found = diagnose(model, mse_step, batch)
    assert (found.line, found.rows) == (marked_line(magnitude), (1,))
    assert torch.equal(torch.cuda.get_rng_state(), before)
