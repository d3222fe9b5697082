"""Twenty varied healthy fits, in which the gradient and the loss move as much as they ever do."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropyFlat
from fastai.optimizer import SGD, Adam, RMSProp, ranger
from fastai.vision.gan import FixedGANSwitcher, GANLearner
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from torch import nn

from tests.runtime.learners import learner_on_rows, on, silenced


@cache
def table(load, standardised=True):
    x, y = (torch.tensor(part) for part in load(return_X_y=True))
    x, y = x.float(), y.float()[:, None] if y.is_floating_point() else y
    if standardised:
        x = x / 16 if load is load_digits else (x - x.mean(0)) / x.std(0)
        y = (y - y.mean()) / y.std() if y.is_floating_point() else y
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return x[order], y[order]


def net(*sizes, between=nn.ReLU):
    layers = [part for pair in zip(sizes, sizes[1:], strict=False) for part in (nn.Linear(*pair), between())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def learner(load, rows, model, loss_func=None, bs=16, opt_func=Adam, standardised=True):
    x, y = (part[:rows] for part in table(load, standardised))
    loss_func = loss_func or (F.mse_loss if y.is_floating_point() else CrossEntropyLossFlat())
    learn = learner_on_rows(x, y, model, loss_func, bs=bs, drop_last=True)
    learn.opt_func = opt_func
    return learn


def digits(rows=320, model=None, **options):
    return learner(load_digits, rows, model or net(64, 32, 10), **options)


def diabetes(model=None, **options):
    return learner(load_diabetes, 320, model or net(10, 32, 1), **options)


def fitted(learn, cbs, *arguments, method="fit", extra=(), **options):
    getattr(learn, method)(*arguments, cbs=[*cbs, *extra], **options)
    return learn


def memorised_and_trained_on(cbs):
    learn = digits(32, nn.Sequential(nn.Dropout(0.05), net(64, 64, 10)), bs=2)
    return fitted(fitted(learn, [], 15, 2e-2), cbs, 8, 1e-3)


def unfrozen_in_mid_fit(cbs):
    learn = digits(model=nn.Sequential(net(64, 64, 32), nn.BatchNorm1d(32), nn.Linear(32, 10)))
    learn.splitter = lambda model: [list(model[0].parameters()), list(model[1:].parameters())]
    for weight in learn.model[0].parameters():
        weight.data.mul_(0.02)  # so that the body's gradients dwarf the head's
    learn.freeze()
    unfreeze = on("before_epoch", lambda learn: learn.epoch == 3 and learn.opt.unfreeze())
    return fitted(learn, cbs, 5, 1e-3, extra=[unfreeze])


def fine_tuned(cbs):
    learn = digits()
    learn.splitter = lambda model: [list(model[0].parameters()), list(model[2].parameters())]
    return fitted(learn, cbs, 3, 2e-2, method="fine_tune", freeze_epochs=2)


def gaussian_nll(pred, y):
    return (pred[:, 1:] + (pred[:, :1] - y).square() / pred[:, 1:].exp()).mean() / 2


def zero_initialised(cbs):
    model = net(64, 32, 32, 10)
    for layer in model[::2]:
        layer.weight.data.mul_(0.01), layer.bias.data.zero_()
    return fitted(digits(model=model), cbs, 6, 1e-2)


def gan(cbs, wasserstein=False):
    x, _ = table(load_digits)
    rows = learner_on_rows(torch.randn(320, 8), x[:320], bs=16, valid=[torch.randn(16, 8), x[:16]])
    generator, critic = nn.Sequential(net(8, 32, 64), nn.Sigmoid()), net(64, 32, 1, between=nn.LeakyReLU)
    if wasserstein:
        learn = GANLearner.wgan(rows.dls, generator, critic, clip=0.1, opt_func=RMSProp, show_img=False)
    else:
        learn = GANLearner(
            rows.dls,
            generator,
            critic,
            lambda fake, *_: F.softplus(-fake).mean(),
            lambda real, fake: F.softplus(-real).mean() + F.softplus(fake).mean(),
            switcher=FixedGANSwitcher(5, 1),
            show_img=False,
        )
    return fitted(silenced(learn), cbs, 10, 5e-3)


class WarmedUpPenalty(Callback):
    def after_loss(self):
        self.learn.loss_grad += 5 * self.pct_train * self.pred.square().mean()
        self.learn.loss = self.loss_grad.clone()


class Recurrent(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(16, 10)
        self.embed = nn.Linear(8, 16)

    def forward(self, x):
        states = self.body(self.embed(x.view(-1, 8, 8)))
        return self.head((states[0] if isinstance(states, tuple) else states)[:, -1])


def convolutional():
    convolution = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*convolution, nn.Flatten(), nn.Dropout(0.3), nn.Linear(288, 10))


def heavy_tailed_counts(cbs):
    x = (3 * torch.randn(320, 6)).exp().round()
    model = nn.Sequential(nn.Identity(), net(6, 16, 1))
    model[0].forward = torch.log1p
    learn = learner_on_rows(x, 100 * x.log1p().sum(1, keepdim=True), model, bs=16)
    return fitted(learn, cbs, 4, 1e-2)


MOMENTUM = partial(SGD, mom=0.9)
FITS = {
    "memorised": lambda cbs: fitted(digits(32, bs=4), cbs, 30, 3e-2),
    "memorised, and trained on": memorised_and_trained_on,
    "one-cycle": lambda cbs: fitted(digits(opt_func=MOMENTUM), cbs, 8, 0.5, method="fit_one_cycle"),
    "warm restarts": lambda cbs: fitted(digits(), cbs, 3, 1, 5e-2, method="fit_sgdr"),
    "MixUp": lambda cbs: fitted(digits(), cbs, 5, 1e-2, extra=[MixUp()]),
    "batches of two": lambda cbs: fitted(
        learner(load_breast_cancer, 120, net(30, 16, 2), bs=2), cbs, 4, 1e-2
    ),
    "batches of two, regression": lambda cbs: fitted(diabetes(bs=2, opt_func=SGD), cbs, 1, 1e-2),
    "accumulation": lambda cbs: fitted(digits(bs=4), cbs, 2, 1e-2, extra=[GradientAccumulation(128)]),
    "a loss that crosses zero": lambda cbs: fitted(
        diabetes(net(10, 64, 2), loss_func=gaussian_nll), cbs, 10, 1e-2
    ),
    "unfrozen in mid-fit": unfrozen_in_mid_fit,
    "fine_tune": fine_tuned,
    "GAN": gan,
    "Wasserstein GAN": partial(gan, wasserstein=True),
    "tiny initial weights": zero_initialised,
    "raw units": lambda cbs: fitted(
        learner(load_breast_cancer, 320, net(30, 16, 2), standardised=False), cbs, 5
    ),
    "heavy-tailed counts": heavy_tailed_counts,
    "a penalty warmed up": lambda cbs: fitted(digits(), cbs, 6, 1e-2, extra=[WarmedUpPenalty()]),
    "LSTM, clipped": lambda cbs: fitted(
        digits(model=Recurrent(nn.LSTM(16, 16, batch_first=True))), cbs, 5, 3e-2, extra=[GradientClip()]
    ),
    "transformer": lambda cbs: fitted(
        digits(model=Recurrent(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))), cbs, 4, 1e-2
    ),
    "convolutions under Ranger": lambda cbs: fitted(
        digits(model=convolutional(), loss_func=LabelSmoothingCrossEntropyFlat(), opt_func=ranger),
        cbs,
        4,
        3e-2,
        method="fit_flat_cos",
    ),
}
