"""Each test fails if the private fastai name behind it moves."""

from fastai.data.load import DataLoader

from fastnan.callbacks import fastai_internals as internals
from tests.runtime.learners import good_batch, learner_on, learner_on_rows, on, pattern


def test_wrapper_runs_between_before_batch_and_after_batch():
    learn, seen = learner_on(pattern(".")), []

    def around(run):
        seen.append("in")
        run()
        seen.append("out")

    internals.wrap_batches(learn, around)
    events = ("before_batch", "after_pred", "after_step", "after_batch")
    learn.fit(1, cbs=[on(name, lambda learn, name=name: seen.append(name)) for name in events])
    assert seen == ["before_batch", "in", "after_pred", "after_step", "out", "after_batch", "in", "out"]


def test_epoch_order_is_the_order_of_the_rows():
    dl = DataLoader(list(range(10)), bs=10, shuffle=True)
    assert dl.one_batch().tolist() == internals.epoch_order(dl)


def test_release_batch():
    learn = learner_on(pattern("."))
    learn.pred = good_batch()
    internals.release_batch(learn)
    assert learn.pred is None


def test_only_inference_counts_as_inferring():
    learn, seen = learner_on_rows(*good_batch()), []
    learn.add_cb(on("before_fit", lambda learn: seen.append(internals.is_inferring(learn))))
    learn.fit(1), learn.validate(), learn.get_preds()
    assert seen == [False, True, True]


def test_only_a_fit_counts_as_fitting():
    learn, seen = learner_on_rows(*good_batch()), []
    learn.add_cb(on("before_fit", lambda learn: seen.append(internals.is_fitting())))
    learn.fit_one_cycle(1), learn.validate()
    assert seen == [True, False]


def test_items_come_from_the_item_maker():
    dl = DataLoader(list(range(3)), bs=3)
    internals.set_item_maker(dl, lambda index: 2 * index)
    assert dl.one_batch().tolist() == [0, 2, 4]
    internals.set_item_maker(dl, None)
    assert dl.one_batch().tolist() == [0, 1, 2]


def test_calling_learner():
    learn, seen = learner_on(pattern(".")), []
    learn.fit(1, cbs=on("before_fit", lambda _: seen.append(internals.calling_learner())))
    assert seen == [learn] and internals.calling_learner() is None
