"""Failures of particular operators, and values that take unusual routes."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

from tests.runtime.diagnosis.support import INF, NAN, Cases, Net, data, mean_step

CASES = Cases()


def gram(net, x):
    hidden = net.fc(x)
    return hidden.mT @ hidden


@CASES.add("backward", [1], "degenerate decomposition")
def eigenvectors_of_repeated_eigenvalues():
    def forward(net, x):
        _, vectors = torch.linalg.eigh(gram(net, x))  # culprit
        return vectors[:, 0, 1]

    return Net(forward), data(9, zero=[1])[:1], mean_step


@CASES.add("forward", [1], "degenerate decomposition")
def inverse_of_a_singular_matrix():
    def forward(net, x):
        return torch.linalg.inv_ex(gram(net, x)).inverse  # culprit

    return Net(forward), data(9, zero=[1])[:1], mean_step


@CASES.add("forward", [6], "degenerate decomposition")
def log_determinant_of_a_singular_matrix():
    def forward(net, x):
        return gram(net, x).logdet()  # culprit

    return Net(forward), data(9, zero=[6])[:1], mean_step


@CASES.add("forward", [6], "0/0")
def cholesky_refuses_a_nan():
    def forward(net, x):
        x = x / x.abs().amax((1, 2), keepdim=True)  # culprit
        return torch.linalg.cholesky(gram(net, x))

    return Net(forward), data(9, zero=[6])[:1], mean_step


@CASES.add("input", [2], "already held")
def svd_refuses_a_nan():
    x, _ = data(9)
    x[2, 0, 0] = NAN
    return Net(lambda net, x: torch.linalg.svdvals(net.fc(x))), (x,), mean_step


@CASES.add("forward", [3], "0/0")
def binary_cross_entropy_refuses_a_nan():
    def forward(net, x, y):
        unit = x / x.norm(dim=1, keepdim=True)  # culprit
        return F.binary_cross_entropy(net.fc(unit).sigmoid(), y.sigmoid())

    return Net(forward), data(zero=[3]), mean_step


@CASES.add("forward", [3], "log of zero")
def distribution_refuses_a_nan():
    def forward(net, x, y):
        level = x.abs().log()  # culprit
        return -Normal(net.fc(level), 1.0, validate_args=True).log_prob(y)

    return Net(forward), data(zero=[3]), mean_step


@CASES.add("forward", [5], "inf - inf")
def categorical_with_every_action_masked():
    def forward(net, x):
        logits = net.fc(x).masked_fill(x == 0, -INF)
        return Categorical(logits=logits, validate_args=True).entropy()  # culprit

    return Net(forward), data(zero=[5])[:1], mean_step


@CASES.add("forward", [5], "0/0")
def multinomial_refuses_a_nan():
    def forward(net, x):
        weights = net.fc(x).abs()
        shares = weights / weights.sum(1, keepdim=True)  # culprit
        return shares.gather(1, torch.multinomial(shares, 1))

    return Net(forward), data(zero=[5])[:1], mean_step


@CASES.add("forward", [0], "log of zero")
def the_step_asserts_that_it_is_finite():
    def forward(net, x):
        level = net.fc(x).abs().log()  # culprit
        if not level.isfinite().all():
            raise FloatingPointError("bad level")
        return level

    return Net(forward), data(zero=[0])


@CASES.add("backward", [4], "slope is infinite")
def norm_of_zero_is_safe_but_its_root_is_not():
    def forward(net, x):
        length = net.fc(x).norm(dim=1)
        return (net.gain * length).pow(0.5)  # culprit

    return Net(forward, gain=nn.Parameter(torch.ones(()))), data(zero=[4])[:1], mean_step


@CASES.add("backward", [2], "slope is infinite")
def acos_of_exactly_one():
    def forward(net, x):
        cos = net.fc(x).cos()
        return cos.acos()  # culprit

    return Net(forward), data(zero=[2])


@CASES.add("forward", [3], "overflow")
def cumprod_overflows():
    def forward(net, x):
        return (1 + net.fc(x).abs()).cumprod(1)  # culprit

    x, y = data()
    x[3] *= 1e15
    return Net(forward), (x, y)


@CASES.add("forward", [3], "division by zero")
def cumprod_underflows_into_a_division():
    def forward(net, x):
        survival = net.fc(x).abs().cumprod(1)
        return 1 / survival  # culprit

    x, y = data()
    x[3] *= 1e-15
    return Net(forward), (x, y)


@CASES.add("forward", [1], "overflow")
def the_first_overflow_is_blamed_and_not_the_sum_of_its_neighbours():
    def forward(net, x):
        grown = (x * net.gain).exp()  # culprit
        return grown.sum(1)

    x, _ = data()
    x[1] = torch.tensor([88.5, 88.5, 88.5, 90])
    return Net(forward, gain=nn.Parameter(torch.ones(4))), (x,), mean_step


@CASES.add("forward", [4], "log of zero")
def value_leaves_through_item():
    def forward(net, x):
        level = x.abs().log()  # culprit
        lowest = level.min().item()
        return net.fc(x) * lowest

    return Net(forward), data(zero=[4])


@CASES.add("forward", [4], "0/0")
def value_leaves_through_numpy():
    def forward(net, x):
        sign = x / x.abs()  # culprit
        doubled = 2 * sign.numpy()
        return net.fc(torch.from_numpy(doubled))

    return Net(forward), data(zero=[4])


@CASES.add("forward", [4], "when it became a tensor")
def value_is_born_in_numpy():
    def forward(net, x):
        return net.fc(torch.from_numpy(np.log(np.abs(x.numpy()))))  # culprit

    return Net(forward), data(zero=[4])


@CASES.add("forward", [6], "log of zero")
def numpy_and_python_randomness():
    np.random.seed(1)
    random.seed(1)
    draws = np.random.RandomState(1).rand(), random.Random(1).random()

    def forward(net, x):
        offset = float((np.random.rand(), random.random()) != draws)
        return (net.fc(x).abs() + offset).log()  # culprit

    return Net(forward), data(zero=[6])


@CASES.add("forward", [], "Python number nan")
def loss_times_a_nan_constant():
    def forward(net, x):
        return net.fc(x) * NAN  # culprit

    return Net(forward), data()


@CASES.add("forward", [], "log of a negative")
def a_weight_leaves_the_domain():
    def forward(net, x):
        return net.fc(x) + net.scale.log()[:, None]  # culprit

    # It has as many elements as the batch has rows, and yet no row is at fault.
    return Net(forward, scale=nn.Parameter(torch.tensor([1.0, 1, -1, 1, 1, 1, 1, 1]))), data()


@CASES.add("parameter", [], "fc.weight")
def nan_weight():
    model = Net(lambda net, x: net.fc(x))
    model.fc.weight.data[1, 2] = NAN
    return model, data()


@CASES.add("parameter", [], "running_var")
def nan_running_statistics_in_eval_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    model[1].running_var[0] = NAN
    return model, data()


@CASES.add("parameter", [], "state[1]")
def nan_recurrent_state():
    return Net(lambda net, x: net.fc(x) + net.state[1], state=[torch.ones(4), torch.full((4,), NAN)]), data()


@CASES.add("forward", [2], "log of zero")
def unused_nan_weight_beside_a_real_fault():
    def forward(net, x):
        return net.fc(x).abs().log()  # culprit

    return Net(forward, spare=nn.Parameter(torch.tensor(NAN))), data(zero=[2])


@CASES.add("backward", [3], "slope is infinite")
def non_reentrant_checkpoint():
    def forward(net, x):
        def block(x):
            root = net.fc(x).abs().sqrt()  # culprit
            return net.fc(root).tanh()

        return checkpoint(block, x, use_reentrant=False)

    return Net(forward), data(zero=[3])


@CASES.add("backward", [3], "hid the forward value")
def value_hidden_inside_nested_checkpoints():
    def forward(net, x):
        def inner(hidden):
            inverse = hidden.reciprocal()  # culprit
            return torch.where(hidden == 0, 0, inverse)

        def outer(hidden):
            return checkpoint(inner, 2 * hidden, use_reentrant=False)

        return checkpoint(outer, net.fc(x), use_reentrant=True)

    return Net(forward), data(zero=[3])


@CASES.add("backward", [5], "slope is infinite")
def in_place_root_on_a_view():
    def forward(net, x):
        hidden = net.fc(x).square() + 0
        hidden[:, :2].sqrt_()  # culprit
        return hidden

    return Net(forward), data(zero=[5])


@CASES.add("backward", [5], "0/0")
def gradient_hook():
    def forward(net, x):
        hidden = net.fc(x)
        hidden.register_hook(lambda grad: grad / grad.norm(dim=1, keepdim=True))  # culprit
        return hidden * x

    return Net(forward), data(zero=[5])


@CASES.add("backward", [5], "slope is infinite")
def sparse_gradient():
    def forward(net, tokens):
        return net.table(tokens).square().sqrt()  # culprit

    table = nn.Embedding(10, 4, sparse=True)
    table.weight.data[5] = 0
    return Net(forward, table=table), (torch.arange(8),), mean_step


@CASES.add("forward", [5], "0/0")
def complex_phase_of_silence():
    def forward(net, x):
        spectrum = torch.fft.rfft(net.fc(x))
        unit = spectrum / spectrum.abs()  # culprit
        return torch.view_as_real(unit)

    return Net(forward), data(zero=[5])[:1], mean_step


@CASES.add("forward", [5], "log of zero")
def inside_vmap():
    def forward(net, x):
        def level(row):
            return row.abs().log()  # culprit

        return torch.vmap(level)(net.fc(x))

    return Net(forward), data(zero=[5])


@CASES.add("backward", [5], "float32 would have held it")
def gradient_overflows_float16():
    def forward(net, x):
        hidden = net.fc(x).half()
        return hidden.float()  # culprit

    x, y = data()
    y[5] = 1e7
    return Net(forward), (x, y)


@CASES.add("forward", [5], "eps=0")
def layer_norm_without_eps():
    def forward(net, x):
        return F.layer_norm(net.fc(x), (4,), eps=0)  # culprit

    return Net(forward), data(zero=[5])


@CASES.add("forward", [], "all zeros")
def weight_norm_of_a_zero_weight():
    def forward(net, x):
        return net.head(x)  # culprit

    head = nn.Linear(4, 4)
    nn.init.zeros_(head.weight)
    return Net(forward, head=nn.utils.parametrizations.weight_norm(head)), data()


@CASES.add("forward", [5], "does not know")
def an_unknown_cause_still_gives_the_line():
    def forward(net, x):
        return torch.special.bessel_y0(net.fc(x).abs())  # culprit

    return Net(forward), data(zero=[5])


@CASES.add("backward", [5], "slope is infinite")
def recurrent_layer_before_a_reentrant_checkpoint():
    def forward(net, x):
        hidden = net.rnn(x)[0].square()
        return checkpoint(torch.sqrt, hidden, use_reentrant=True)  # culprit

    return Net(forward, rnn=nn.GRU(4, 4, bias=False, batch_first=True)), data(3, zero=[5])
