"""Failures whose rows are hard to tell."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.runtime.diagnosis.support import NAN, Cases, Net, data, mean_step

CASES = Cases()


@CASES.add("backward", [2, 5], "slope is infinite")
def pairwise_distance_of_equal_rows():
    def forward(net, x):
        hidden = net.fc(x)
        squares = (hidden[:, None] - hidden).square().sum(2) + torch.eye(8)
        return squares.sqrt()  # culprit

    x, _ = data()
    x[5] = x[2]
    return Net(forward), (x,), mean_step


@CASES.add("forward", [2, 5], "division by zero")
def equal_tokens_repel_infinitely():
    def forward(net, tokens):
        hidden = net.table(tokens)
        return 1 / (torch.cdist(hidden, hidden) + torch.eye(8))  # culprit

    return Net(forward, table=nn.Embedding(9, 4)), (torch.tensor([0, 1, 2, 3, 4, 2, 6, 7]),), mean_step


@CASES.add("forward", [2, 5], "log of zero")
def condensed_distances_have_no_batch_axis():
    def forward(net, x):
        return -torch.pdist(net.fc(x)).log()  # culprit

    x, _ = data()
    x[5] = x[2]
    return Net(forward), (x,), mean_step


@CASES.add("backward", [], "slope is infinite")
def pairwise_distance_on_the_diagonal():
    def forward(net, x):
        hidden = net.fc(x)
        return (hidden[:, None] - hidden).square().sum(2).sqrt()  # culprit

    return Net(forward), data()[:1], mean_step


@CASES.add("forward", [6], "0/0")
def contrastive_anchor_without_a_positive():
    def forward(net, x, labels):
        hidden, own = F.normalize(net.fc(x)), torch.eye(8, dtype=torch.bool)
        logp = (hidden @ hidden.T).masked_fill(own, float("-inf")).log_softmax(1)
        positive = (labels[:, None] == labels) & ~own
        return -logp.masked_fill(~positive, 0).sum(1) / positive.sum(1)  # culprit

    return Net(forward), (data()[0], torch.tensor([0, 0, 1, 1, 0, 1, 2, 0])), mean_step


@CASES.add("forward", [4], "overflow")
def similarity_matrix_overflows_along_one_row_and_column():
    def forward(net, x):
        hidden = net.fc(x).abs()
        return (hidden @ hidden.T).exp()  # culprit

    x, _ = data()
    x[4] *= 1e4
    return Net(forward), (x,), mean_step


@CASES.add("forward", [1, 4, 7], "log of zero")
def flattened_batch_times_time():
    def forward(net, x):
        return net.fc(x.flatten(0, 1)).abs().log()  # culprit

    x, y = data(3)
    x[[1, 4, 7], [0, 2, 1]] = 0
    return Net(forward), (x, y.flatten(0, 1))


@CASES.add("forward", [6], "log of zero")
def flattened_time_times_batch():
    def forward(net, x):
        return net.fc(x.transpose(0, 1).flatten(0, 1)).abs().log()  # culprit

    x, _ = data(3)
    x[6, 1] = 0
    return Net(forward), (x,), mean_step


@CASES.add("forward", [6], "log of zero")
def time_axis_as_long_as_the_batch():
    def forward(net, x):
        return net.fc(x.transpose(0, 1)).abs().log()  # culprit

    x, _ = data(8)
    x[6, 1] = 0
    return Net(forward), (x,), mean_step


@CASES.add("input", [3], "already held")
def time_first_batch():
    x = torch.randn(5, 8, 4)
    x[1, 3, 0] = NAN
    return Net(lambda net, x: net.rnn(x)[0][-1], rnn=nn.LSTM(4, 4)), (x, torch.randn(8, 4))


@CASES.add("forward", [1, 6], "empty reduction")
def loop_over_rows():
    def forward(net, x):
        return torch.stack([h[row != 0].mean() for h, row in zip(net.fc(x), x, strict=True)])  # culprit

    return Net(forward), data(zero=[1, 6])[:1], mean_step


@CASES.add("forward", [5], "log of zero")
def selection_renumbers_the_rows():
    def forward(net, x, used):
        return net.fc(x[used]).abs().log()  # culprit

    used = torch.tensor([False, True, False, True, True, True, False, True])
    return Net(forward), (data(zero=[0, 5])[0], used), mean_step


@CASES.add("forward", [2], "log of zero")
def rows_are_sorted_inside_the_model():
    def forward(net, x):
        return net.fc(x[x.abs().sum(1).argsort()]).abs().log()  # culprit

    return Net(forward), data(zero=[2])[:1], mean_step


@CASES.add("forward", [3], "overflow")
def huge_row_in_a_sum_over_the_batch():
    def forward(net, x):
        hidden = net.fc(x)
        return hidden.T @ hidden  # culprit

    x, _ = data()
    x[3] *= 1e20
    return Net(forward), (x,), mean_step


@CASES.add("forward", [3], "0/0")
def state_as_large_as_the_batch():
    def forward(net, x):
        net.state = 0.5 * net.state + x
        return net.fc(net.state) / x.abs().sum(1, keepdim=True)  # culprit

    return Net(forward, state=torch.zeros(8, 4)), data(zero=[3])


@CASES.add("forward", [], "0/0")
def constant_column():
    def forward(net, x):
        return net.fc((x - x.mean(0)) / x.std(0))  # culprit

    x, y = data()
    x[:, 1] = 2
    return Net(forward), (x, y)


@CASES.add("forward", [], "single value")
def spread_of_one_valid_row_in_the_middle():
    def forward(net, x, valid):
        return net.fc(x)[valid, 0].std()  # culprit

    return Net(forward), (data()[0], torch.arange(8) == 3), mean_step


@CASES.add("forward", [], "single value")
def spread_of_a_class_with_one_member():
    def forward(net, x, labels):
        return net.fc(x)[labels == 1].var(0)  # culprit

    return Net(forward), (torch.randn(4, 4), torch.tensor([0, 0, 1, 0])), mean_step


@CASES.add("forward", [], "0/0")
def absent_class():
    def forward(net, x, labels):
        members = F.one_hot(labels, 8).float()
        return members.T @ net.fc(x) / members.sum(0)[:, None]  # culprit

    return Net(forward), (data()[0], torch.tensor([0, 1, 2, 3, 4, 5, 6, 6])), mean_step


@CASES.add("input", range(8), "already held")
def whole_column_missing():
    x, y = data()
    x[:, 2] = NAN
    return nn.Linear(4, 4), (x, y)


@CASES.add("input", range(0, 128, 3), "already held")
def many_missing_rows():
    x, y = data(rows=128)
    x[::3, 2] = NAN
    return nn.Linear(4, 4), (x, y)


@CASES.add("input", [1, 6], "already held")
def bad_input_and_bad_target_in_different_rows():
    x, y = data()
    x[1, 0] = y[6, 0] = NAN
    return nn.Linear(4, 4), (x, y)


@CASES.add("forward", [2, 5], "overflow")
def second_row_fails_at_a_later_layer():
    def forward(net, x):
        once = x.exp()  # culprit
        return net.fc(once.exp())

    x, y = torch.rand(8, 4), torch.rand(8, 4)
    x[2], x[5] = 100, 10
    return Net(forward), (x, y)


@CASES.add("forward", [0, 1, 2, 3, 4, 6, 7], "log of zero")
def all_rows_but_one():
    def forward(net, x):
        return net.fc(x).abs().log()  # culprit

    return Net(forward), data(zero=[0, 1, 2, 3, 4, 6, 7])


@CASES.add("forward", [1], "log of zero")
def fault_before_a_spread_over_two_rows():
    def forward(net, x):
        level = net.fc(x).abs().log()  # culprit
        return level / level.std(0)

    return Net(forward), data(zero=[1], rows=3)


@CASES.add("backward", [9, 20], "slope is infinite")
def two_of_many_rows_without_a_batch_axis():
    def forward(net, x):
        return torch.stack([row.square().sum().sqrt() for row in net.fc(x)])  # culprit

    return Net(forward), data(zero=[9, 20], rows=32)[:1], mean_step


@CASES.add("target", [41], "already held")
def one_fatal_target_among_many_harmless_ones():
    def step(model, batch):
        x, y = batch
        return F.mse_loss(model(x)[:, 1:], y[:, 1:])

    x, y = data(rows=128)
    y[::2, 0], y[41, 2] = NAN, NAN
    return nn.Linear(4, 4), (x, y), step
