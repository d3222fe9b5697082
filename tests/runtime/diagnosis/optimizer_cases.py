"""Optimizers that spoil weights although every gradient is finite."""

from functools import partial
from typing import NamedTuple

import torch
from fastai import optimizer as fastai
from torch import nn


class Case(NamedTuple):
    make: object  # from parameters to an optimizer
    words: str  # in the root cause
    blamed: object = None  # the code with a line marked as the culprit
    returns: bool = True  # after a rollback
    dtype: torch.dtype = torch.float32
    meddle: object = None  # called with the model and the optimizer before the third step


def model_and_batches(dtype=torch.float32):
    """One input column is always 0, and the last bias starts at 0."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
    nn.init.zeros_(model[2].bias)
    x = torch.randn(60, 8, 4) * torch.tensor([1.0, 1, 0, 1])
    return model, [(rows.to(dtype), rows.sum(1, keepdim=True).to(dtype)) for rows in x]


class HandWritten(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.state[p]["step"] = self.state[p].get("step", 0) + 1
                    self.update(p, self.state[p], group["lr"])
        return loss


class NoEps(HandWritten):
    def update(self, p, state, lr):
        squares = state.setdefault("squares", torch.zeros_like(p)).add_(p.grad**2)
        p -= lr * p.grad / squares.sqrt()  # culprit


class EpsAfterRsqrt(HandWritten):
    def update(self, p, state, lr):
        squares = state.setdefault("squares", torch.zeros_like(p)).add_(p.grad**2)
        inverse = squares.rsqrt().add_(1e-8)  # culprit
        p -= lr * p.grad * inverse


class UnitRows(HandWritten):
    def update(self, p, state, lr):
        p.div_(p.norm())  # culprit
        p -= lr * p.grad


class ForgotTheSquare(HandWritten):
    def update(self, p, state, lr):
        average = state.setdefault("average", torch.zeros_like(p)).mul_(0.9).add_(p.grad, alpha=0.1)
        scale = average.sqrt() + 1e-8  # culprit
        p.addcdiv_(p.grad, scale, value=-lr)


class CountsFromZero(HandWritten):
    def update(self, p, state, lr):
        average = state.setdefault("average", torch.zeros_like(p)).lerp_(p.grad, 0.1)
        unbiased = average / (1 - 0.9 ** (state["step"] - 1))  # culprit
        p -= lr * unbiased


class Factored(HandWritten):
    def update(self, p, state, lr):
        if p.ndim == 2:
            columns = state.setdefault("columns", p.new_zeros(p.size(1))).lerp_(p.grad.square().mean(0), 0.2)
            scale = columns.rsqrt()  # culprit
            p -= lr * p.grad * scale


class FailsAtTheFifthStep(HandWritten):
    def update(self, p, state, lr):
        p -= lr * p.grad / p.new_tensor(state["step"] - 5).abs()  # culprit


class Looking(torch.optim.Optimizer):
    """Wraps another, without calling its base's constructor."""

    def __init__(self, params):
        self.inner = NoEps(params)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


def signed_step(p, lr, **kwargs):
    p.data.sub_(lr * p.grad / p.grad.abs())  # culprit


def first_state(name, value):
    def meddle(model, optimizer):
        optimizer.state[model[0].weight][name][1:3, 0] = value

    return meddle


def setting(name, value):
    return lambda model, optimizer: optimizer.param_groups[0].update({name: value})


def write_a_weight(model, optimizer):
    optimizer.register_step_post_hook(lambda *args: model[0].weight.data[1].fill_(torch.nan))


ADAM = partial(torch.optim.Adam, lr=0.01)
CASES = {
    **{
        kind.__name__: Case(kind, f"the optimizer {kind.__name__} made", kind.update)
        for kind in (
            NoEps,
            EpsAfterRsqrt,
            UnitRows,
            ForgotTheSquare,
            CountsFromZero,
            Factored,
            FailsAtTheFifthStep,
        )
    },
    "wrapped": Case(Looking, "the optimizer Looking made", NoEps.update),
    "stepper": Case(partial(fastai.Optimizer, cbs=[signed_step], lr=0.01), "0/0", signed_step),
    "half": Case(ADAM, "eps is 1e-08, which float16 weights cannot hold", dtype=torch.float16),
    "half, foreach": Case(partial(ADAM, foreach=True), "float16 weights cannot hold", dtype=torch.float16),
    "half, fastai": Case(
        partial(fastai.RMSProp, lr=0.01), "float16 weights cannot hold", dtype=torch.float16
    ),
    "eps of 0": Case(partial(fastai.Adam, lr=0.01, eps=0), "eps is 0"),
    "eps of 0 in a wrapper": Case(partial(fastai.OptimWrapper, opt=torch.optim.Adagrad, eps=0), "eps is 0"),
    "tiny eps": Case(partial(torch.optim.RMSprop, eps=1e-50), "float32 weights cannot hold"),
    "decay above 1": Case(torch.optim.RMSprop, "alpha is 30", meddle=setting("alpha", 30.0)),
    "rate as a tensor": Case(ADAM, "the learning rate is nan", meddle=setting("lr", torch.tensor(torch.nan))),
    "spoiled state": Case(
        ADAM, "exp_avg of 0.weight", returns=False, meddle=first_state("exp_avg", torch.nan)
    ),
    "negative state": Case(
        ADAM, "exp_avg_sq is negative", returns=False, meddle=first_state("exp_avg_sq", -9)
    ),
    "other code": Case(ADAM, "no fault shows", returns=False, meddle=write_a_weight),
    "overflow": Case(partial(torch.optim.SGD, lr=3e37, momentum=0.9), "diverged", returns=False),
}
