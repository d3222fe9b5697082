import math

import pandas as pd
import pytest
import torch
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from torch import nn

from fastnan import NanDetector, NanDetectorCallback, NanGuard
from tests.runtime.learners import assert_identical, good_batch, learner_on, on, pattern, silenced


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), Apply(function), nn.Linear(4, 1))


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def test_forward(caplog):
    model, x = network(torch.log), good_batch()[0]
    hidden = model[:2](x).detach()
    with NanDetector(model) as watch:
        model(x).sum().backward()
    first = watch.first
    assert (first.module, first.phase, first.shape, first.nan_count) == ("2", "forward", (8, 4), 0)
    assert (first.inf_count, first.input_range) == ((hidden == 0).sum(), (0, hidden.max()))
    assert watch.first_forward is first and watch.first_backward.phase == "backward"
    assert all(f"{name}: " in caplog.messages[-1] for name, _ in model.named_parameters())
    assert hook_count(model) == 0


def test_backward_names_the_module_that_made_the_gradient():
    model = network(torch.sqrt)
    with NanDetector(model) as watch:
        model(good_batch()[0]).sum().backward()
    assert (watch.first.module, watch.first.phase, watch.first.inherited) == ("2", "backward", False)
    assert watch.first_forward is None


def test_healthy_step_is_silent_and_unchanged(caplog):
    watched, plain = network(torch.tanh), network(torch.tanh)
    with NanDetector(watched) as watch:
        watched(good_batch()[0]).sum().backward()
    plain(good_batch()[0]).sum().backward()
    assert watch.first is None and caplog.messages == []
    assert_identical([p.grad for p in watched.parameters()], [p.grad for p in plain.parameters()])


def test_nested_outputs_and_inputs_changed_in_place():
    model = nn.Sequential(Apply(lambda x: {"fine": torch.arange(2), "deep": [(None, x.log_())]}))
    with NanDetector(model) as watch:
        model(torch.tensor([-1.0, 3.0]))
    assert (watch.first.module, watch.first.nan_count, watch.first.input_range) == ("0", 1, (-1, 3))


@pytest.mark.parametrize(
    "ignore", [lambda model: "0", lambda model: [model[0]], lambda model: (nn.Sequential,)]
)
def test_ignored_modules_and_their_children(ignore):
    model = Apply(lambda x: model[0](x).softmax(0))
    model.add_module("0", nn.Sequential(Apply(torch.log)))
    model = nn.ModuleList([model.get_submodule("0"), model])
    with NanDetector(model, ignore=ignore(model)) as watch:
        model[1](torch.tensor([0.0, 1.0]))
    assert watch.first is None
    with NanDetector(model) as watch:
        model[1](torch.tensor([0.0, 1.0]))
    assert watch.first.module == "0.0"


def test_phases_can_be_switched_off_and_sightings_reset():
    model = network(torch.log)
    with NanDetector(model, forward=False) as watch:
        model(good_batch()[0]).sum().backward()
        assert watch.first.phase == "backward"
        watch.reset()
        assert watch.first is None
        loss = model(good_batch()[0]).sum()
    loss.backward()  # after the block, so no hook on the graph may fire
    assert watch.first is None


def test_no_hook_survives_an_exception():
    model = network(lambda x: x[math.nan])
    with pytest.raises(IndexError), NanDetector(model):
        model(good_batch()[0])
    assert hook_count(model) == 0


def test_unknown_module_name():
    with pytest.raises(ValueError, match="'head'"):
        NanDetector(network(torch.log), ignore=["head"])


@pytest.mark.parametrize("guarded", [False, True])
def test_callback_alone_or_beside_the_guard(guarded, caplog):
    learn, detector, guard = learner_on(pattern(".x..")), NanDetectorCallback(), NanGuard()
    learn.fit(1, cbs=[detector, guard] if guarded else detector)
    assert (detector.first.module, detector.first.phase, detector.first.inherited) == ("0", "forward", True)
    assert caplog.text.count("gradient norms") == 1 and hook_count(learn.model) == 0
    assert [incident.diagnosis.rows for incident in guard.incidents] == [(2,)] * guarded
    detector.reset()
    assert detector.first is None


@pytest.mark.parametrize("method", ["get_preds", "validate"])
def test_callback_in_a_prediction(method):
    learn, detector = learner_on(pattern(".."), valid=pattern(".x")), NanDetectorCallback()
    getattr(learn, method)(dl=learn.dls.valid, cbs=[detector])
    assert (detector.first.module, detector.first.inherited) == ("0", True)
    getattr(learn, method)(dl=learn.dls.train, cbs=[detector])
    assert detector.first is None and hook_count(learn.model) == 0 and "_do_one_batch" not in vars(learn)


def test_callback_in_predict_after_a_fit():
    frame = pd.DataFrame({"age": torch.randn(20).numpy(), "y": torch.randn(20).numpy()})
    dls = TabularDataLoaders.from_df(frame, cont_names=["age"], y_names="y", bs=4)
    detector = NanDetectorCallback()
    learn = silenced(tabular_learner(dls, layers=[2], cbs=detector))
    learn.fit(1)
    assert detector.first is None
    learn.predict(pd.Series({"age": math.nan}))
    assert detector.first.module == "bn_cont"


def test_what_a_fit_saw_outlasts_predictions_during_and_after_it():
    detector = NanDetectorCallback()
    learn = learner_on(pattern("x."), cbs=detector)
    learn.fit(
        1, cbs=[NanGuard(), on("after_epoch", lambda learn: learn.get_preds(dl=learn.dls.valid, inner=True))]
    )
    seen = detector.first
    learn.get_preds(dl=learn.dls.valid)
    assert seen is not None and detector.first is seen
