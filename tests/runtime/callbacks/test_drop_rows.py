import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.data.core import TfmdDL
from fastai.torch_core import TensorImage
from torch import nn

from fastnan import DropNanRows, NanGuard, NonFiniteError
from fastnan.tensors.nested import tensors_in
from tests.runtime.batches import SEPARABLE, TIED, images, labels, samples
from tests.runtime.diabetes import diabetes_learner, valid_loss
from tests.runtime.learners import (
    NAN,
    assert_identical,
    bad_batch,
    good_batch,
    is_finite,
    learner_on,
    learner_on_rows,
    on,
    pattern,
)


def test_dirty_diabetes_trains_as_well_as_clean():
    clean, dirty, drop = diabetes_learner(bs=88), diabetes_learner(bs=88, dirty_share=0.05), DropNanRows()
    clean.fit(30, 0.02)
    dirty.fit(30, 0.02, cbs=drop)
    assert valid_loss(dirty) <= 1.1 * valid_loss(clean)
    assert drop.dropped_items == [n for n, (x, _) in enumerate(dirty.dls.train.dataset) if x.isnan().any()]
    assert drop.n_dropped == 30 * 18


def test_dropping_equals_never_having_the_rows():
    dirty = learner_on([bad_batch(row=0), good_batch(1)])
    clean = learner_on([tuple(part[1:] for part in good_batch()), good_batch(1)])
    dirty.fit(2, cbs=DropNanRows())
    clean.fit(2)
    assert_identical(dirty, clean)


class TwoInputs(nn.Linear):
    def forward(self, first, second):
        return super().forward(first + second["extra"])


@pytest.mark.parametrize(
    ("options", "dropped"), [({}, [1, 4, 6]), ({"targets": False}, [1, 4]), ({"inputs": False}, [6])]
)
def test_several_inputs_keep_their_types(options, dropped):
    x, y = good_batch()
    extra = x.clone()
    x[1, 0], extra[4, 3], y[6] = NAN, torch.inf, NAN
    inputs = ([TensorImage(row) for row in x], [{"extra": row} for row in extra])
    train = TfmdDL(list(zip(*inputs, y, strict=True)), bs=8, num_workers=0)
    learn, seen, drop = learner_on([train.one_batch()], TwoInputs(4, 1)), [], DropNanRows(**options)
    learn.dls.loaders[0] = train
    learn.fit(1, cbs=[drop, on("before_batch", lambda learn: seen.extend([*learn.xb, *learn.yb]), order=0)])
    assert drop.dropped_items == dropped and type(seen[0]) is TensorImage
    assert len(seen[0]) == len(seen[1]["extra"]) == len(seen[2]) == 8 - len(dropped)


def test_rows_go_before_mixup_spreads_them():
    guard, learn = NanGuard(), learner_on(pattern("xxx"))
    learn.fit(1, cbs=[MixUp(), DropNanRows(), guard])
    assert guard.incidents == [] and is_finite(learn.model)


@pytest.mark.parametrize("rows_left", [0, 1])
def test_too_few_rows_for_batchnorm_are_skipped_without_trace(rows_left):
    dirty = learner_on([bad_batch(row=slice(rows_left, None)), good_batch()])
    clean = learner_on([good_batch()])
    dirty.fit(2, cbs=DropNanRows())
    clean.fit(2)
    assert_identical(dirty, clean)


def test_one_row_is_enough_without_batchnorm():
    learn = learner_on([bad_batch(row=slice(1, None))], nn.Linear(4, 1), valid=[good_batch()])
    learn.fit(1, cbs=DropNanRows())
    assert len(learn.recorder.losses) == 1


def test_an_epoch_with_nothing_left_is_an_error():
    with pytest.raises(NonFiniteError, match="16 of 16 rows"):
        learner_on([bad_batch(row=slice(None))] * 2).fit(1, cbs=DropNanRows())


@pytest.mark.parametrize("valid", [False, True])
def test_validation_is_filtered_on_request_and_predictions_never(valid):
    learn, drop = learner_on_rows(*good_batch(), valid=bad_batch(row=5)), DropNanRows(valid=valid)
    learn.add_cb(drop).fit(1)
    assert torch.tensor([valid_loss(learn), learn.validate()[0]]).isfinite().tolist() == [valid, valid]
    assert drop.dropped_valid_items == [5] * valid and drop.dropped_items == []
    assert len(learn.get_preds()[0]) == 8


def test_wrong_arguments():
    with pytest.raises(ValueError, match="inputs or targets"):
        DropNanRows(inputs=False, targets=False)
    with pytest.raises(ValueError, match="True or False"):
        DropNanRows("inputs")


class Recording(nn.Linear):
    """Takes any batch, and keeps what it was given."""

    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, batch):
        self.seen += [batch] * self.training
        return self.weight.sum()


def fit_collated(collate, n=4, bad=(1,)):
    """Return the first input that the model saw, and the callback."""
    loader = torch.utils.data.DataLoader(samples(2 * n, bad), n, collate_fn=collate)
    learn, drop = learner_on([good_batch()], Recording(), lambda pred, y: pred), DropNanRows()
    learn.dls.loaders[0] = loader
    learn.fit(1, cbs=drop)
    return learn.model.seen[0], drop


PAIRS = [name for name, build in SEPARABLE.items() if type(build(samples(4))) is tuple]


@pytest.mark.parametrize("name", sorted(set(PAIRS) - {"packed"}))  # fastai cannot move that one to a device
def test_batches_as_people_build_them(name):
    seen, drop = fit_collated(SEPARABLE[name])
    expected = SEPARABLE[name]([row for item, row in enumerate(samples(4)) if item != 1])[0]
    torch.testing.assert_close(tensors_in(seen), tensors_in(expected))
    assert (drop.dropped_items, drop.n_dropped) == ([1], 1)


DOUBTFUL = {
    "samples or views": (3, lambda rows: (images(rows), labels(rows)), "3 samples, or 3 views"),
    "graph": (4, lambda rows: (TIED["graph object"](rows), labels(rows)), "tied together"),
    "pairs": (7, lambda rows: (torch.stack(images(rows)), torch.arange(7).roll(1)), "may pair its rows"),
    "shared": (4, lambda rows: ({"x": labels(rows), "mean": sum(images(rows))}, labels(rows)), "share"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_batch_whose_rows_are_in_doubt_is_left_whole(name, caplog):
    n, collate, words = DOUBTFUL[name]
    seen, drop = fit_collated(collate, n, bad=(1, n + 1))
    torch.testing.assert_close(tensors_in(seen), tensors_in(collate(samples(n, [1]))[0]), equal_nan=True)
    assert drop.n_dropped == 0 and caplog.text.count("left batch 0 of epoch 0 whole") == 1
    assert words in caplog.text
