"""Further programs after public bug reports."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import (
    Categorical,
    Dirichlet,
    Gamma,
    LogNormal,
    MultivariateNormal,
    Normal,
    kl_divergence,
)

from tests.runtime.diagnosis.programs import Programs, batches
from tests.runtime.diagnosis.reported_bugs import mlp, sgd, table
from tests.runtime.diagnosis.support import Net, mse_step

PROGRAMS = Programs()


@PROGRAMS.add("rounding|cancel", r"clamp\(min=", tried=True)
def variance_as_mean_square_minus_squared_mean():
    def forward(net, x):
        h = x * net.gain
        variance = h.square().mean(1, keepdim=True) - h.mean(1, keepdim=True).square()
        return net.fc(h) + torch.sqrt(variance)  # culprit

    x = torch.randn(96, 4)
    x[5] = torch.tensor([300.1, 300.1, 300.1001, 300.1])
    return Net(forward, gain=nn.Parameter(torch.ones(4))), mse_step, batches(x, torch.randn(96, 4))


@PROGRAMS.add(r"batch\[0\].*negative", "before|correct", never="missing value", tried=False)
def gamma_correction_after_normalisation():
    def forward(net, x):
        return net.fc(x ** (1 / 2.2))  # culprit

    return Net(forward), mse_step, batches((torch.rand(96, 4) - 0.45) / 0.22, torch.randn(96, 4))


@PROGRAMS.add("Linear|linear", "softplus|exp", never=r"clamp\(", tried=False)
def variance_head_without_an_activation():
    def step(model, batch):
        mean, variance = model(batch[0]).chunk(2, 1)
        return F.gaussian_nll_loss(mean, batch[1], variance)  # culprit

    return mlp(4, 2), step, batches(*table())


@PROGRAMS.add("relu|ReLU", "softplus|floor|exp", tried=False)
def scale_from_a_relu():
    def step(model, batch):
        mean, raw = model(batch[0]).chunk(2, 1)
        scale = F.relu(raw)
        return -Normal(mean, scale).log_prob(batch[1]).mean()  # culprit

    return nn.Linear(4, 2), step, batches(*table())


@PROGRAMS.add(r"batch\[1\].*exactly 0", "clamp|leave|missing")
def zero_claims_under_a_log_normal():
    def step(model, batch):
        return -LogNormal(model(batch[0]), 1.0).log_prob(batch[1]).mean()  # culprit

    y = torch.randn(96, 1).exp()
    y[20] = 0
    return mlp(), step, batches(torch.randn(96, 4), y)


@PROGRAMS.add(r"batch\[1\].*exactly 0", "clamp|leave|missing")
def dry_days_under_a_gamma():
    def step(model, batch):
        shape, rate = F.softplus(model(batch[0])).chunk(2, 1)
        return -Gamma(shape, rate).log_prob(batch[1]).mean()  # culprit

    y = torch.rand(96, 1) + 0.1
    y[torch.rand(96) < 0.1] = 0
    return mlp(4, 2), step, batches(torch.randn(96, 4), y)


@PROGRAMS.add(r"batch\[1\]", "smooth|correct|leave", never=r"clamp\(", tried=False)
def one_hot_labels_under_a_dirichlet():
    def step(model, batch):
        return -Dirichlet(model(batch[0]).exp() + 1).log_prob(batch[1]).mean()  # culprit

    return mlp(4, 3), step, batches(torch.randn(96, 4), F.one_hot(torch.randint(3, (96,))).float())


@PROGRAMS.add("negative", "logits|softmax", never=r"clamp\(", tried=False)
def logits_given_to_categorical_as_probs():
    def step(model, batch):
        return -Categorical(model(batch[0])).log_prob(batch[1]).mean()  # culprit

    return nn.Linear(4, 3), step, batches(torch.randn(96, 4), torch.randint(3, (96,)))


@PROGRAMS.add("definite|symmetric", "definite|scale_tril", never="eye", tried=False)
def covariance_straight_from_a_layer():
    def step(model, batch):
        out = model(batch[0])
        covariance = out[:, 2:].view(-1, 2, 2)
        return -MultivariateNormal(out[:, :2], covariance).log_prob(batch[1]).mean()  # culprit

    return mlp(4, 6), step, batches(torch.randn(96, 4), torch.randn(96, 2))


@PROGRAMS.add("sigmoid", "logits|logsigmoid")
def cross_entropy_written_by_hand_saturates():
    def step(model, batch):
        x, y = batch
        p = torch.sigmoid(model(x))
        return -(y * torch.log(p) + (1 - y) * torch.log(1 - p)).mean()  # culprit

    x = torch.randn(96, 4)
    model = mlp()
    return model, step, batches(x, (x[:, :1] > 0).float()), torch.optim.Adam(model.parameters(), 0.05)


@PROGRAMS.add(r"batch\[1\].*-1", "0 or 1|map -1", never="lower the learning rate")
def labels_of_minus_one_under_bce_with_logits():
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    x, model = torch.randn(320, 4), mlp()
    return model, step, batches(x, x[:, :1].sign()), sgd(model, 0.3), 60


@PROGRAMS.add("diverged|grew", "learning rate", never="initiali|normalise")
def rate_a_hundred_times_too_high():
    model = mlp()
    return model, mse_step, batches(*table()), sgd(model, 3.0)


@PROGRAMS.add(r"batch\[0\]", "scale|normalise")
def pixels_of_0_to_255_under_sgd():
    model = mlp()
    return model, mse_step, batches(torch.rand(96, 4) * 255, torch.randn(96, 1)), sgd(model, 1e-2)


@PROGRAMS.add(r"noise.*epoch", "softplus|exp|log", never=r"clamp\(|diverged", tried=False)
def task_weight_learned_as_a_raw_variance():
    def step(model, batch):
        x, y = batch
        return (F.mse_loss(model.fc(x), y) / model.noise + torch.log(model.noise)).sum()  # culprit

    x = torch.randn(96, 4)
    model = Net(None, noise=nn.Parameter(torch.ones(1)))
    return model, step, batches(x, x * 0.5), torch.optim.Adam(model.parameters(), 5e-2)


@PROGRAMS.add(r"batch\[1\]", "masked_fill|clamp|leave")
def box_of_zero_width():
    def step(model, batch):
        x, box = batch
        width = box[:, 1:] - box[:, :1]
        return F.smooth_l1_loss(model(x), torch.log(width / 16))  # culprit

    box = torch.rand(96, 2).cumsum(1) * 50
    box[9, 1] = box[9, 0]
    return mlp(), step, batches(torch.randn(96, 4), box)


@PROGRAMS.add(r"prototypes.*zeros", "initiali", never=r"clamp\(|masked_fill", tried=False)
def prototypes_initialised_to_zero():
    def step(model, batch):
        unit = model.prototypes / model.prototypes.norm(dim=1, keepdim=True)  # culprit
        return F.cross_entropy(model.fc(batch[0]) @ unit.T, batch[1])

    model = Net(None, prototypes=nn.Parameter(torch.zeros(3, 4)))
    return model, step, batches(torch.randn(96, 4), torch.randint(3, (96,)))


@PROGRAMS.add(r"std.*exactly 0", r"masked_fill|clamp|std", never="earlier batch")
def stored_statistics_of_a_constant_feature():
    def forward(net, x):
        return net.fc((x - net.mean) / net.std)  # culprit

    x = torch.randn(96, 4)
    x[:, 2] = 1
    model = Net(forward)
    model.register_buffer("mean", x.mean(0))
    model.register_buffer("std", x.std(0))
    return model, mse_step, batches(x, torch.randn(96, 4))


@PROGRAMS.add("rounding|exactly 1", "clamp", tried=True)
def angular_error_of_a_perfect_prediction():
    def step(model, batch):
        x, y = batch
        cos = F.cosine_similarity(x * model.gain, y, dim=1)
        return torch.acos(cos).mean()  # culprit

    x, y = torch.randn(96, 4), torch.randn(96, 4)
    y[:4] = x[:4] * 3
    return Net(None, gain=nn.Parameter(torch.ones(4))), step, batches(x, y)


@PROGRAMS.add("ignored", 'reduction="sum"|skip|ignore')
def loss_module_on_a_crop_of_only_void():
    def step(model, batch):
        return model.criterion(model.fc(batch[0]), batch[1])  # culprit

    y = torch.randint(4, (96,))
    y[32:48] = 255
    return Net(None, criterion=nn.CrossEntropyLoss(ignore_index=255)), step, batches(torch.randn(96, 4), y)


@PROGRAMS.add("mask|-inf|infinit", "label_smoothing|finite|finfo", never="select the unmasked")
def label_smoothing_over_masked_logits():
    def step(model, batch):
        logits = model(batch[0]).masked_fill(torch.tensor([False, False, True]), float("-inf"))
        return F.cross_entropy(logits, batch[1], label_smoothing=0.1)  # culprit

    return mlp(4, 3), step, batches(torch.randn(96, 4), torch.randint(2, (96,)))


@PROGRAMS.add("Linear|linear", "softplus|exp|positive|relu", never=r"clamp\(min=-1 ", tried=False)
def rmsle_of_an_unbounded_prediction():
    def step(model, batch):
        x, y = batch
        return torch.sqrt(F.mse_loss(torch.log(model(x * 5) + 1), torch.log(y + 1)))  # culprit

    return nn.Linear(4, 1), step, batches(torch.randn(96, 4), torch.rand(96, 1) * 9)


@PROGRAMS.add(r"batch\[1\].*exactly 1", "1e-6", tried=True)
def squashed_action_inverted_at_the_limit():
    def step(model, batch):
        x, action = batch
        raw = 0.5 * torch.log((1 + action) / (1 - action))  # culprit
        return F.smooth_l1_loss(model(x), raw)

    action = torch.randn(96, 1).tanh()
    action[7] = 1
    return mlp(), step, batches(torch.randn(96, 4), action)


@PROGRAMS.add("float16", "float32|float\\(\\)|bfloat16", never="learning rate|diverged")
def sum_of_squares_in_half():
    def forward(net, x):
        h = (net.fc(x).abs() * 60 + 150).half()
        return (h / h.pow(2).sum(1, keepdim=True).sqrt()).float() + h.pow(2).sum().float() * 1e-9  # culprit

    return Net(forward), mse_step, batches(torch.randn(96, 4), torch.randn(96, 4))


@PROGRAMS.add("frequenc|exactly 0", "count|weight|clamp|masked_fill|leave")
def class_weights_counted_in_the_batch():
    def step(model, batch):
        x, y = batch
        frequency = F.one_hot(y, 4).float().mean(0)
        weight = 1 / frequency  # culprit
        return -(F.one_hot(y, 4) * model(x).log_softmax(1) * weight).mean()

    return mlp(4, 4), step, batches(torch.randn(96, 4), torch.randint(3, (96,)))


@PROGRAMS.add("negative", "positive", never="rounding in|correct `a - a")
def multi_scale_ssim_of_unlike_images():
    def step(model, batch):
        x, y = batch
        a, b = model(x), y
        contrast = ((a - a.mean(1, keepdim=True)) * (b - b.mean(1, keepdim=True))).mean(1)
        return 1 - (contrast**0.2856).mean()  # culprit

    return mlp(4, 8), step, batches(torch.randn(96, 4), torch.randn(96, 8))


@PROGRAMS.add("exp", "floor", never=r"x\.clamp")
def kl_between_normals_with_an_underflowed_std():
    def step(model, batch):
        mean, log_std = model(batch[0]).chunk(2, 1)
        std = log_std.exp()
        return kl_divergence(Normal(mean, std, validate_args=False), Normal(0.0, 1.0)).mean()  # culprit

    x, model = torch.randn(96, 4), nn.Linear(4, 2)
    model.weight.data.fill_(1)
    x[8] = -28
    return model, step, batches(x, x)


@PROGRAMS.add("rounds to 1", "eps|logit|clamp")
def probabilities_clipped_at_one_minus_1e_10():
    def step(model, batch):
        x, y = batch
        p = torch.sigmoid(model(x)).clamp(1e-10, 1 - 1e-10)
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()  # culprit

    x, model = torch.rand(96, 4), nn.Linear(4, 1)
    model.weight.data.fill_(1)
    x[40] = 6
    return model, step, batches(x, torch.rand(96, 1).round())


@PROGRAMS.add(r"table\.weight", "clamp|masked_fill|normalize", tried=True)
def padding_embedding_normalised():
    def step(model, batch):
        vectors = model.table(batch[0])
        unit = vectors / vectors.norm(dim=-1, keepdim=True)  # culprit
        return F.mse_loss(model.fc(unit).mean(1), batch[1])

    model = Net(None, table=nn.Embedding(9, 4, padding_idx=0))
    return model, step, batches(torch.randint(9, (96, 5)), torch.randn(96, 4))


@PROGRAMS.add("no minimum", "sign")
def loss_with_the_wrong_sign():
    def step(model, batch):
        return -F.mse_loss(model(batch[0]), batch[1])

    model = mlp()
    return model, step, batches(*table()), sgd(model, 0.01), 200


@PROGRAMS.add("exactly 0", "clamp", never="outside the model", tried=True)
def magnitude_spectrogram_of_padding():
    def step(model, batch):
        spectrum = torch.view_as_real(torch.fft.rfft(model.fc(batch[0])))
        magnitude = torch.sqrt(spectrum[..., 0] ** 2 + spectrum[..., 1] ** 2)  # culprit
        return F.l1_loss(magnitude, batch[1].expand(-1, 3))

    x, y = table()
    x[4] = 0
    return Net(None), step, batches(x, y)
