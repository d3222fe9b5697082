"""A digit classifier with a side task, and a bug in its loss."""

import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from sklearn.datasets import load_digits
from torch import Tensor, nn

N_TRAIN = 1400


def digit_and_ink_loss(pred: Tensor, digit: Tensor, ink: Tensor) -> Tensor:
    """Name the digit, and estimate the ink in its right-hand stroke, on a log scale."""
    log_ink = torch.log(ink)
    return F.cross_entropy(pred[:, :10], digit) + 0.1 * F.mse_loss(pred[:, 10], log_ink)


def accuracy(pred: Tensor, digit: Tensor, ink: Tensor) -> Tensor:
    """The share of digits named rightly."""
    return (pred[:, :10].argmax(1) == digit).float().mean()


def make_learner() -> Learner:
    """Make the same Learner every time."""
    torch.manual_seed(0)
    data = load_digits()
    images, digits = torch.tensor(data.images, dtype=torch.float32) / 16, torch.tensor(data.target)
    ink = images[:, :, 5].sum(1)  # three narrow digits leave this column blank
    samples = list(zip(images.flatten(1), digits, ink, strict=True))
    samples = [samples[index] for index in torch.randperm(len(samples)).tolist()]
    samples.sort(key=lambda sample: bool(sample[2]))  # those three go to the training set
    train = TfmdDL(samples[:N_TRAIN], bs=32, shuffle=True, num_workers=0)
    train.rng.seed(0)
    dls = DataLoaders(train, TfmdDL(samples[N_TRAIN:], bs=256, num_workers=0), device="cpu")
    dls.n_inp = 1
    model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 11))
    return Learner(dls, model, loss_func=digit_and_ink_loss, metrics=accuracy)
