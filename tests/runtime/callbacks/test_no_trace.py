"""A fit that skips a batch ends exactly where a fit without that batch does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.rnn import rnn_cbs
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.optimizer import OptimWrapper, ranger
from fastai.text.models import AWD_LSTM, awd_lstm_lm_config, get_language_model
from torch import nn

from fastnan import NanGuard
from tests.runtime.learners import (
    NAN,
    assert_identical,
    good_batch,
    is_finite,
    learner_on,
    mlp,
    on,
    pattern,
    training_state,
    without_bad,
)


class Stateful(nn.Module):
    """Keeps state in every way that models do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.old_style = nn.utils.spectral_norm(nn.Linear(4, 1))
        self.register_buffer("rebound", torch.zeros(4))
        self.register_buffer("through_data", torch.zeros(4), persistent=False)
        self.in_place, self.listed, self.steps = torch.zeros(4), [(torch.zeros(4),)], 0

    def forward(self, x):
        h = self.fc(x) + self.rebound + self.through_data + self.in_place + self.listed[0][0] + self.steps
        h = h + getattr(self, "added_later", 0)
        level = 0.1 * h.detach().mean(0)
        self.rebound, self.added_later, self.listed[0] = level, level.clone(), (level,)
        self.through_data.data.lerp_(level, 0.5)
        self.in_place.add_(level)
        self.steps += 1
        return self.old_style(h)


class TrackingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, pred, y):
        self.centre.lerp_(pred.detach().mean(), 0.1)
        return F.mse_loss(pred - self.centre, y)


SETUPS = {
    "plain": dict,
    "stateful model": lambda: {"model": Stateful(), "valid": [good_batch()]},
    "stateful loss": lambda: {"loss_func": TrackingLoss()},
    "accumulation": lambda: {"cbs": GradientAccumulation(24)},
    "clipping": lambda: {"cbs": GradientClip(0.1)},
    "lookahead": lambda: {"opt_func": partial(ranger, k=2)},
    "torch optimizer": lambda: {"opt_func": partial(OptimWrapper, opt=torch.optim.AdamW)},
    "layer outside the optimizer": lambda: {"splitter": lambda model: list(model[4].parameters())},
}


@pytest.mark.parametrize("text", ["x....", "..x.xx..."])
@pytest.mark.parametrize("setup", SETUPS)
def test_skipping_equals_never_seeing(setup, text):
    guarded, clean = (
        learner_on(pattern(text), **SETUPS[setup]()),
        learner_on(without_bad(text), **SETUPS[setup]()),
    )
    guard = NanGuard()
    guarded.fit(2, 1e-2, cbs=guard)
    clean.fit(2, 1e-2)
    assert len(guard.incidents) == 2 * text.count("x")
    assert_identical(guarded, clean)
    assert guarded.recorder.values == clean.recorder.values


def test_gradients_pending_from_an_earlier_fit_are_kept():
    guarded, clean = (learner_on(pattern(".."), cbs=GradientAccumulation(64)) for _ in range(2))
    for learn, batches in ((guarded, pattern("x..")), (clean, without_bad("x.."))):
        learn.fit(1)
        learn.dls.train.batches = batches
    guarded.fit(1, cbs=NanGuard())
    clean.fit(1)
    assert_identical(guarded, clean)


def test_lazy_layers_survive_a_bad_first_batch():
    model, guard = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1)), NanGuard()
    learner_on(pattern("x.."), model, valid=[good_batch()]).fit(1, cbs=guard)
    assert len(guard.incidents) == 1 and is_finite(model)
    assert model[1].num_batches_tracked == 2


def test_schedule_and_random_streams_move_on():
    def outcome(text):
        learn, seen = learner_on(pattern(text), mlp(dropout=0.5), valid=[good_batch()]), []
        record = on(
            "before_batch", lambda learn: seen.append((learn.opt.hypers[0]["lr"], torch.get_rng_state()))
        )
        learn.fit_one_cycle(1, 1e-2, cbs=[NanGuard(), record])
        return seen

    assert_identical(outcome(".x.x."), outcome("....."))


def test_later_callbacks_see_the_last_real_loss():
    seen = []
    learner_on(pattern(".x.")).fit(
        1, cbs=[NanGuard(), on("after_batch", lambda learn: seen.append(learn.loss.item()))]
    )
    assert seen[1] == seen[0] != seen[2]


def language_learner(batches):
    torch.manual_seed(0)
    config = {**awd_lstm_lm_config, "emb_sz": 8, "n_hid": 8, "n_layers": 2}
    model = get_language_model(AWD_LSTM, 20, config, drop_mult=1e-12)  # fastai fails at exactly 0

    def loss_func(pred, y):
        return F.cross_entropy(pred.flatten(0, 1), y.flatten())

    return learner_on(batches, model, loss_func, cbs=rnn_cbs(alpha=2, beta=1))


def token_batch(seed, top=19):
    tokens = torch.randint(2, 19, (4, 6), generator=torch.Generator().manual_seed(seed))
    tokens[1, 2] = top
    return tokens[:, :-1], tokens[:, 1:]


def test_awd_lstm_hidden_state_is_restored():
    def poison(module, inputs, output):
        return torch.where((inputs[0] == 19)[..., None], NAN, output)

    good = [token_batch(seed, top=5) for seed in range(3)]
    guarded, clean = language_learner([good[0], token_batch(7), *good[1:]]), language_learner(good)
    guarded.model[0].encoder_dp.register_forward_hook(poison)
    guard = NanGuard()
    guarded.fit(1, cbs=guard)
    clean.fit(1)
    assert [incident.batch for incident in guard.incidents] == [1]
    assert_identical(guarded, clean)


def test_rnn_regularizer_reaches_only_loss_grad():
    learn, guard, states = language_learner([token_batch(seed) for seed in range(3)]), NanGuard(), []

    def overflow_once(learn):
        states.append(training_state(learn)["model"])
        learn.rnn_regularizer.alpha = float("inf") if learn.iter == 1 else 2

    learn.fit(1, cbs=[guard, on("before_batch", overflow_once)])
    (incident,) = guard.incidents
    assert (incident.trigger, incident.loss) == ("loss", float("inf"))
    assert_identical(states[1], states[2])


def test_compiled_model():
    def compiled(batches):
        return learner_on(batches, torch.compile(mlp(), backend="aot_eager"), valid=[good_batch()])

    guarded, clean, guard = compiled(pattern(".x..")), compiled(without_bad(".x..")), NanGuard()
    guarded.fit(1, cbs=guard)
    clean.fit(1)
    assert guard.incidents[0].diagnosis.rows == (2,)
    assert guard.incidents[0].parameters[0].name == "0.weight"
    assert_identical(guarded.model.state_dict(), clean.model.state_dict())
