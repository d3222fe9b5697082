"""`probe(learn)`, with real Learners."""

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.hook import HookCallback
from fastai.callback.mixup import MixUp
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import FocalLossFlat
from fastai.torch_core import set_seed
from fastai.vision.all import DataBlock, ImageBlock, IndexSplitter, MaskBlock, TensorMask
from torch import nn, rand, randint, randn

from fastnan import NanGuard, probe
from tests.runtime.applications.test_text import language_learner
from tests.runtime.applications.test_vision import dice_loss, mask_of, write_images
from tests.runtime.learners import assert_identical, learner_on_rows, mlp, silenced


def log_loss(pred, y):
    return F.mse_loss(pred, y.log())


def learner(loss_func=log_loss, model=None):
    set_seed(0)
    return learner_on_rows(randn(32, 4), rand(32, 1) + 1, model or mlp(dropout=0.3), loss_func)


def test_it_takes_a_training_batch_and_runs_it_in_training_mode():
    modes = set()
    learn = learner(lambda pred, y: modes.add((learn.model.training, learn.training)) or log_loss(pred, y))
    learn.model.eval()
    (finding,) = probe(learn.add_cb(NanGuard()))
    assert finding.edge == "a sample's target is 0" and finding.reproduce() == finding.diagnosis
    assert modes == {(True, True)} and not (learn.model.training or learn.training)


def classifier():
    set_seed(0)
    return learner_on_rows(randn(32, 4), randint(3, (32,)), mlp(0.3, 3), FocalLossFlat()).add_cb(MixUp())


def seeded_language_learner():
    set_seed(0)
    return language_learner()


@pytest.mark.parametrize("make", [learner, classifier, seeded_language_learner])
def test_a_fit_goes_on_as_if_nothing_had_happened(make):
    learners = []
    for probes in (False, True):
        learners.append(learn := make())
        learn.fit(1)
        if probes:
            probe(learn, trials=30)
        learn.fit(1)
    assert_identical(*learners)


def test_the_seed_picks_the_batch():
    learn = learner()
    first = probe(learn)[0].batch
    learn.dls.train.one_batch()
    assert torch.equal(probe(learn)[0].batch[0], first[0])
    assert not torch.equal(probe(learn, seed=1)[0].batch[0], first[0])


def test_a_batch_may_be_given_and_a_step_may_not():
    x = randn(5, 4)
    assert torch.equal(probe(learner(), batch=(x, rand(5, 1) + 1))[0].batch[0], x)
    with pytest.raises(TypeError, match="own step"):
        probe(learner(), log_loss)
    with pytest.raises(TypeError, match="tuple of inputs and targets"):
        probe(learner(), batch=x)


def test_torchs_own_loaders():
    loader = torch.utils.data.DataLoader(list(zip(randn(9, 4), rand(9, 1), strict=True)), 4, shuffle=True)
    assert probe(Learner(DataLoaders(loader, loader), mlp(), log_loss))[0].diagnosis.op == "log"


class Standardise(Callback):
    batches = 0

    def before_fit(self):
        raise AssertionError("it has no need to be started")

    def before_batch(self):
        self.batches += 1
        self.learn.xb = (self.x / self.x.norm(dim=1, keepdim=True),)


def test_edges_go_through_the_callbacks_that_change_a_batch():
    learn = learner(F.mse_loss).add_cb(callback := Standardise())
    (finding,) = probe(learn)
    assert finding.diagnosis.source.startswith("self.learn.xb =") and callback.batches == 0


class ActivityPenalty(HookCallback):
    def hook(self, module, inputs, output):
        return output

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad - self.hooks.stored[0].sum().log()


def test_a_callback_that_must_be_started_is_ended_too():
    learn = learner(F.mse_loss)
    learn.add_cb(ActivityPenalty(modules=[learn.model[2]], detach=False, cpu=False))
    (finding,) = probe(learn)
    assert "is dead" in finding.edge and finding.reproduce() == finding.diagnosis
    assert not learn.model[2]._forward_hooks


class Normalised(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return (hidden / (hidden.abs().amax(1, keepdim=True) + 1e-8))[:, :1]


def test_float16_counts_where_the_learner_uses_it():
    assert not probe(learner(F.mse_loss, Normalised(4, 3, bias=False)))
    assert not probe(learner(F.mse_loss, Normalised(4, 3, bias=False)).to_bf16())
    (finding,) = probe(learner(F.mse_loss, Normalised(4, 3, bias=False)).to_fp16())
    assert "float16" in str(finding) and not torch.is_autocast_enabled("cpu")
    assert not (report := probe(learner(F.mse_loss).to_fp16())), report


def test_the_witness_is_shown_through_show_batch(tmp_path):
    block = DataBlock((ImageBlock, MaskBlock(["skin", "lesion"])), get_y=mask_of, splitter=IndexSplitter([0]))
    dls = block.dataloaders(write_images(tmp_path, 5, lambda _: False), bs=4, num_workers=0)
    finding, *_ = probe(silenced(Learner(dls, nn.Conv2d(3, 2, 1), dice_loss)))
    assert finding.diagnosis.source.startswith("recall = ") and type(finding.batch[1]) is TensorMask
    finding.show_batch()
    (axes,) = plt.gcf().axes
    _, mask = axes.images
    assert not mask.get_array().any()
    plt.close("all")


def test_the_model_visits_the_loaders_device_and_comes_back(sim):
    devices = set()
    learn = learner(lambda pred, y: devices.add(pred.device.type) or log_loss(pred, y))
    learn.dls.to(sim.DEVICE)
    assert probe(learn)[0].reproduce().op == "log" and devices == {"sim"}
    assert all(tensor.is_cpu for tensor in learn.model.state_dict().values())
