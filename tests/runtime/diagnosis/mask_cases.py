"""Failures among intended infinities and NaNs."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.runtime.diagnosis.support import INF, NAN, Cases, Net, data, mean_step

CASES = Cases()


def padded(empty=(3,)):
    x, y = data(5)
    padding = torch.zeros(8, 5, dtype=torch.bool)
    padding[:, 4] = True
    padding[list(empty)] = True
    return x, padding, y


@CASES.add("forward", [3, 6], "fully masked softmax row")
def softmax_after_masked_fill():
    def forward(net, x, padding):
        scores = (net.fc(x) @ x.mT).masked_fill(padding[:, None], -INF)
        weights = scores.softmax(-1)  # culprit
        return weights @ x

    return Net(forward), padded((3, 6))


@CASES.add("forward", [3], "fully masked softmax row")
def softmax_after_log_of_mask():
    def forward(net, x, padding):
        bias = (~padding).float().log()
        scores = net.fc(x) @ x.mT + bias[:, None]
        return scores.softmax(-1) @ x  # culprit

    return Net(forward), padded()


@CASES.add("forward", [3], "fully masked softmax row")
def additive_mask_in_the_batch():
    def forward(net, x, bias):
        scores = net.fc(x) @ x.mT + bias[:, None]
        return scores.softmax(-1) @ x  # culprit

    x, padding, y = padded()
    return Net(forward), (x, torch.zeros(8, 5).masked_fill(padding, -INF), y)


@CASES.add("forward", [2], "fully masked softmax row")
def two_masks_cover_a_row_together():
    def forward(net, x, padding):
        scores = net.fc(x) @ x.mT + net.causal
        scores = scores.masked_fill(padding[:, None], -INF)
        return scores.softmax(-1) @ x  # culprit

    x, padding, y = padded(())
    padding[2, 0] = True
    return Net(forward, causal=torch.full((5, 5), -INF).triu(1)), (x, padding, y)


@CASES.add("forward", [3], "fully masked softmax row")
def mask_that_overflows_float16():
    def forward(net, x, padding):
        scores = (net.fc(x) @ x.mT).masked_fill(padding[:, None], -1e9)
        scores = scores.half()
        return scores.softmax(-1).float() @ x  # culprit

    return Net(forward), padded()


@CASES.add("forward", [3], "inf - inf")
def softmax_written_out():
    def forward(net, x, padding):
        scores = net.fc(x).sum(-1) + (~padding).float().log()
        top = scores.amax(1, keepdim=True)
        shifted = scores - top  # culprit
        return shifted.exp()[..., None] * x

    return Net(forward), padded()


@CASES.add("forward", [3], "fully masked softmax row")
def multihead_attention_all_padding():
    def forward(net, x, padding):
        x = x.transpose(0, 1)
        mixed, _ = net.attention(x, x, x, key_padding_mask=padding)  # culprit
        return mixed.transpose(0, 1)

    return Net(forward, attention=nn.MultiheadAttention(4, 2)), padded()


@CASES.add("forward", [5], "overflow")
def overflow_inside_fused_attention():
    def forward(net, x, padding):
        heads = net.fc(x)[:, None]
        mask = ~padding[:, None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask)[:, 0]  # culprit

    x, padding, y = padded(())
    x[5] *= 1e20
    return Net(forward), (x, padding, y)


@CASES.add("forward", [3], "0/0")
def pooling_after_stock_transformer():
    def forward(net, x, padding):
        hidden = net.encoder(x, src_key_padding_mask=padding)
        keep = (~padding)[..., None]
        return (hidden * keep).sum(1) / keep.sum(1)  # culprit

    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return Net(forward, encoder=encoder), padded()[:2], mean_step


@CASES.add("forward", [3], "fully masked row")
def max_pooling_of_only_padding():
    def forward(net, x, padding):
        hidden = net.fc(x).masked_fill(padding[..., None], -INF)
        pooled = hidden.amax(1)  # culprit
        return net.fc(pooled)

    return Net(forward), padded()[:2], mean_step


@CASES.add("forward", [6], "masked entry")
def target_is_a_masked_class():
    def forward(net, x, y):
        logits = net.fc(x) + net.banned
        return F.cross_entropy(logits, y)  # culprit

    y = torch.tensor([0, 1, 2, 0, 1, 2, 3, 0])
    return Net(forward, banned=torch.tensor([0, 0, 0, -INF])), (data()[0], y), mean_step


@CASES.add("forward", [1], "0 times inf")
def entropy_after_log_of_mask():
    def forward(net, x, allowed):
        logits = net.fc(x) + allowed.log()
        logp = logits.log_softmax(1)
        return logp.exp() * logp  # culprit

    allowed = torch.ones(8, 4)
    allowed[1, 2] = 0
    return Net(forward), (data()[0], allowed), mean_step


@CASES.add("backward", [], "0 times inf")
def learned_temperature_after_masking():
    def forward(net, x, padding):
        scores = (net.fc(x) @ x.mT).masked_fill(padding[:, None], -INF)
        scores = scores / net.temperature  # culprit
        return scores.softmax(-1) @ x

    return Net(forward, temperature=nn.Parameter(torch.ones(()))), padded(())


@CASES.add("forward", [4], "log of zero")
def log_of_one_hot_is_no_mask():
    def forward(net, x, y):
        log_y = y.log()  # culprit
        return y * (log_y - net.fc(x).log_softmax(1))

    y = torch.rand(8, 4).softmax(1)
    y[4] = torch.tensor([0.0, 1, 0, 0])
    return Net(forward), (data()[0], y), mean_step


@CASES.add("forward", [5], "log of zero")
def nan_to_num_before_a_real_fault():
    def forward(net, x):
        unit = (x / x.abs()).nan_to_num()
        return net.fc(unit).abs().log()  # culprit

    x, y = data(zero=[5])
    x[1, 0] = x[2, 3] = 0
    return Net(forward), (x, y)


@CASES.add("forward", [6], "log of a negative")
def missing_targets_beside_a_real_fault():
    def forward(net, x, y):
        error = net.fc(x) - y.log()  # culprit
        return error[~y.isnan()].square()

    x, y = torch.randn(8, 4), torch.rand(8, 4) + 1
    y[::2, 1], y[6, 2] = NAN, -1
    return Net(forward), (x, y), mean_step


@CASES.add("forward", [2], "overflow")
def harmless_nan_row_through_the_same_matmul():
    def forward(net, x):
        hidden = x @ torch.full((4, 4), 1e30)  # culprit
        return net.fc(hidden[~x.isnan().any(1)] * 1e-30)

    x, _ = data()
    x[0, 0], x[2] = NAN, 1e10
    return Net(forward), (x,), mean_step


@CASES.add("input", [5], "already held")
def only_one_of_the_missing_inputs_is_filled():
    def forward(net, x):
        return net.fc(torch.cat([x[:, :2].nan_to_num(), x[:, 2:]], 1))

    x, y = data()
    x[:, 0], x[5, 3] = NAN, NAN
    return Net(forward), (x, y)


@CASES.add("target", [5], "already held")
def nan_targets_are_masked_but_an_inf_is_not():
    def step(model, batch):
        x, y = batch
        known = ~y.isnan()
        return F.mse_loss(model(x)[known], y[known])

    x, y = data()
    y[[0, 2, 7], 1], y[5, 0] = NAN, INF
    return nn.Linear(4, 4), (x, y), step


@CASES.add("forward", [4], "0/0")
def nanmean_of_a_row_of_intended_nans():
    def forward(net, x):
        kept = torch.where(x == 0, NAN, net.fc(x))
        return kept.nanmean(1)  # culprit

    x, _ = data(zero=[4])
    x[:, 0] = 0
    return Net(forward), (x,), mean_step


@CASES.add("forward", [1], "division by zero")
def uninitialised_memory_is_filled_before_the_fault():
    def forward(net, x):
        out = torch.empty(8, 4)
        out.numpy()[:] = NAN  # the worst that `empty` can return
        out[:, :2] = net.fc(x)[:, :2]
        out[:, 2:] = 1 / x[:, 2:]  # culprit
        return out

    return Net(forward), data(zero=[1])


@CASES.add("forward", [7], "log of zero")
def a_harmless_origin_at_each_of_many_steps():
    def forward(net, x):
        steps = []
        for t in range(30):
            unused = x[:, t, :2] / 0
            used = net.fc(x[:, t]).abs().log()  # culprit
            steps.append(torch.cat([unused, used], 1))
        return torch.stack(steps, 1)[..., 2:]

    x, y = data(30)
    x[7, 25] = 0
    return Net(forward), (x, y)


@CASES.add("backward", [2], "hid the forward value")
def hidden_inf_meets_a_weight_on_a_later_line():
    def forward(net, x):
        inverse = 1 / x  # culprit
        hidden = net.fc(inverse)
        return torch.where(x == 0, 0, hidden)

    return Net(forward), data(zero=[2])


@CASES.add("backward", [2], "hid the forward value")
def where_hides_the_root_of_a_negative():
    def forward(net, x):
        hidden = x * net.gain
        root = hidden.sqrt()  # culprit
        return torch.where(hidden > 0, root, 0)

    x, y = torch.rand(8, 4) + 1, torch.randn(8, 4)
    x[2, 1] = -1
    return Net(forward, gain=nn.Parameter(torch.ones(4))), (x, y)


@CASES.add("forward", [3], "fully masked softmax row")
def mask_made_by_dividing():
    def forward(net, x, padding):
        penalty = 1 / (~padding).float()
        scores = net.fc(x) @ x.mT - penalty[:, None]
        return scores.softmax(-1) @ x  # culprit

    return Net(forward), padded()


@CASES.add("forward", [2], "log of zero")
def gumbel_noise_is_no_mask():
    def forward(net, x, uniform):
        noise = -(-uniform.log()).log()  # culprit
        return (net.fc(x) + noise).softmax(1) * x

    uniform = torch.rand(8, 4)
    uniform[2, 1], uniform[5, 0] = 1, 0
    return Net(forward), (data()[0], uniform), mean_step


@CASES.add("forward", [6], "log of zero")
def log_of_an_exposure_of_zero_is_no_mask():
    def forward(net, x, exposure):
        offset = exposure.log()  # culprit
        log_rate = net.fc(x) + offset
        return log_rate.exp() - x.abs() * log_rate

    exposure = torch.ones(8, 1)
    exposure[6] = 0
    return Net(forward), (data()[0], exposure), mean_step


@CASES.add("backward", [3], "fully masked softmax row")
def masked_row_is_cleaned_after_softmax():
    def forward(net, x, padding):
        scores = net.fc(x) @ x.mT + torch.where(padding, -INF, 0)[:, None]
        weights = scores.softmax(-1)  # culprit
        return weights.nan_to_num() @ x

    return Net(forward), padded()
