"""The parts of a Learner that the guard watches and replays."""

from collections.abc import Mapping
from inspect import isroutine
from typing import Any

import torch
from fastai.callback.mixup import MixHandler
from fastai.learner import Learner
from torch import Tensor, nn

from fastnan.settings import Settings
from fastnan.tensors.ranks import bare


def _loss_objects(learn: Learner) -> tuple[Any, Any]:
    """The loss, and what it wraps if it is one of fastai's or a `partial`."""
    mixer = getattr(learn.loss_func, "__self__", None)  # MixUp stands in for the loss during training
    loss_func = mixer.old_lf if isinstance(mixer, MixHandler) else learn.loss_func
    return loss_func, getattr(loss_func, "func", None)


def watched_roots(learn: Learner) -> list[nn.Module]:
    """The model, then the loss if it is a module."""
    return [bare(learn.model), *(loss for loss in _loss_objects(learn) if isinstance(loss, nn.Module))]


def stateful_loss(learn: Learner) -> list[Any]:
    """The loss if it is some other object of the user's, which may keep state in its attributes."""
    return [
        loss
        for loss in _loss_objects(learn)
        if hasattr(loss, "__dict__")
        and not (isinstance(loss, nn.Module) or isroutine(loss) or type(loss).__module__ == "fastai.losses")
    ]


def components_of(learn: Learner, settings: Settings) -> dict[str, Tensor]:
    """The user's named losses. One that is None is switched off for this batch."""
    if settings.components is None:
        return {}
    parts = settings.components(learn)
    if not isinstance(parts, Mapping):
        raise TypeError(f"components must return a dict of named losses, not {type(parts).__name__}")
    return {str(name): torch.as_tensor(part) for name, part in parts.items() if part is not None}
