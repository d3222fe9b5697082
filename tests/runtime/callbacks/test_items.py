"""From rows of a batch to dataset items and columns."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.data import WeightedDL
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.tabular.all import TabularDataLoaders

from fastnan import DropNanRows, NanGuard, find_nan_items
from tests.runtime.learners import NAN, good_batch, learner_on_rows, on


def data(*bad_items):
    x, y = good_batch(rows=42)
    x[list(bad_items), 1] = NAN
    return x, y


def blamed_items(learn, *callbacks):
    guard = NanGuard()
    learn.fit(2, cbs=[guard, *callbacks])
    return {incident.diagnosis.items for incident in guard.incidents if incident.diagnosis}


def skip_some(item):
    if item[0][0] > 0.8 and item[0].isfinite().all():
        raise SkipItemException
    return item


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"dl_type": TfmdDL},
        {"after_item": skip_some},
        {"dl_type": partial(WeightedDL, wgts=[1] * 42)},
    ],
    ids=["shuffled", "workers", "transformed", "skipped items", "weighted"],
)
def test_items_are_right(options):
    np.random.seed(1)
    assert {item for items in blamed_items(learner_on_rows(*data(29), **options)) for item in items} == {29}


def test_a_callback_that_peeks_at_the_loader_does_not_mislead():
    peek = on("after_batch", lambda learn: learn.dls.train.one_batch())
    assert blamed_items(learner_on_rows(*data(29)), peek) == {(29,)}


def test_no_index_rather_than_a_wrong_one():
    assert blamed_items(learner_on_rows(*data(41), num_workers=2, shuffle=False, after_item=skip_some)) == {
        ()
    }
    learn = learner_on_rows(*data(29))
    learn.dls.loaders[0] = torch.utils.data.DataLoader(
        learn.dls.train.dataset, 7, num_workers=2, in_order=False
    )
    assert blamed_items(learn) == {()}


@pytest.mark.parametrize("workers", [0, 2])
def test_items_of_a_torch_loader(workers):
    learn = learner_on_rows(*data(29))
    loader = torch.utils.data.DataLoader(learn.dls.train.dataset, 7, shuffle=True, num_workers=workers)
    learn.dls.loaders[0] = loader
    assert blamed_items(learn) == {(29,)}
    assert "_get_iterator" not in vars(loader)


class IndexesAtOnce(TfmdDL):
    """As time-series libraries load: the dataset is read once a batch, and not always as drawn."""

    def do_item(self, index):
        return index or 0

    def create_item(self, index):
        return self.dataset[index or 0]

    def create_batch(self, indices):
        return self.dataset[sorted(indices) if self.shuffle else slice(indices[0], indices[0] + self.bs)]


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": True, "num_workers": 2}, {}])
def test_items_of_a_loader_that_reads_a_batch_at_once(options):
    learn = learner_on_rows(*data())
    dataset = torch.utils.data.TensorDataset(*data(29))
    learn.dls.loaders[0] = IndexesAtOnce(dataset, 8, **{"num_workers": 0, **options})
    assert blamed_items(learn) == {(29,)}
    assert find_nan_items(learn.dls.train)["item"].tolist() == [29]


def test_items_stay_right_after_rows_are_dropped():
    x, y = data(24, 25)
    y[29] = NAN
    assert blamed_items(learner_on_rows(x, y, shuffle=False), DropNanRows(targets=False)) == {(29,)}


def places(frame):
    return [tuple(row) for row in frame.itertuples(index=False)]


@pytest.mark.parametrize(
    "make",
    [
        partial(DataLoader, bs=8, shuffle=True, drop_last=True),
        partial(TfmdDL, bs=8, num_workers=2, after_item=None),
        partial(DataLoader, bs=8, num_workers=2, after_item=skip_some),
        partial(torch.utils.data.DataLoader, batch_size=8, shuffle=True, drop_last=True),
    ],
    ids=["fastai", "workers", "skipped items", "torch"],
)
def test_find_nan_items(make):
    x, y = data(3, 41)
    x[41, 2:], y[20] = torch.inf, -torch.inf
    x[20, 0] = 0
    assert places(find_nan_items(make(list(zip(x, y, strict=True))))) == [
        (3, "input 0", None, 1, 0),
        (20, "target 0", None, 0, 1),
        (41, "input 0", None, 1, 2),
    ]


def test_find_nan_items_names_columns_and_keys():
    frame = pd.DataFrame({"age": [1.0, NAN, 3, 4], "pay": [1, 2, 3, torch.inf], "y": [NAN, 2.0, 3, 4]})
    dls = TabularDataLoaders.from_df(frame, cont_names=["age", "pay"], y_names="y", valid_idx=[2], bs=2)
    assert places(find_nan_items(dls.train)) == [
        (0, "target 0", "y", 1, 0),
        (1, "input 1", "age", 1, 0),
        (2, "input 1", "pay", 0, 1),
    ]
    nested = DataLoader([({"mel": torch.tensor([1.0, n / 2 or NAN])}, 0) for n in range(3)], bs=2)
    assert places(find_nan_items(nested)) == [(0, "input 0['mel']", None, 1, 0)]


def test_scanning_clean_data_finds_nothing_and_disturbs_nothing():
    scanned, untouched = (learner_on_rows(*data()).dls.train for _ in range(2))
    before = torch.get_rng_state()
    found = find_nan_items(scanned)
    assert found.empty and list(found) == ["item", "where", "column", "nan_count", "inf_count"]
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(scanned.one_batch()[0], untouched.one_batch()[0])


def test_find_nan_items_wants_one_loader():
    with pytest.raises(TypeError, match=r"dls\.train"):
        find_nan_items(DataLoaders(DataLoader([1], bs=1)))
