"""fastai's tabular and collaborative filtering applications."""

import numpy as np
import pandas as pd
import pytest
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, tabular_learner

from fastnan import DropNanRows, NanGuard, NonFiniteError, find_nan_items, load_incident
from tests.runtime.learners import is_finite, silenced


@pytest.fixture
def houses():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(120, 3)), columns=["area", "age", "price"])
    return frame.assign(town=random.choice(["north", "south"], 120))


def house_learner(frame, procs, **options):
    continuous = [name for name in frame if name not in ("town", "price")]
    dls = TabularDataLoaders.from_df(
        frame,
        procs=procs,
        cat_names=["town"],
        cont_names=continuous,
        y_names="price",
        valid_idx=range(100, 120),
        bs=10,
        **options,
    )
    return silenced(tabular_learner(dls, layers=[8]))


def test_unfilled_missing_value(houses, caplog, monkeypatch):
    houses.loc[17, "age"] = np.nan
    learn, guard = house_learner(houses, [Categorify, Normalize]), NanGuard()
    learn.fit(3, cbs=guard)
    diagnosis = guard.incidents[0].diagnosis
    assert (diagnosis.phase, diagnosis.columns, set(diagnosis.items)) == ("input", ("age",), {17})
    assert "column age" in caplog.text and "FillMissing" in caplog.text and is_finite(learn.model)
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    guard.show_items()
    assert "<td>NaN</td>" in shown[0].data and f"{houses.area[17]:.4f}"[:-1] in shown[0].data
    assert find_nan_items(learn.dls.train)[["item", "column"]].values.tolist() == [[17, "age"]]
    drop = DropNanRows()
    learn.fit(3, cbs=[drop, NanGuard("raise")])
    assert drop.dropped_items == [17]


def test_incident_file_gives_the_same_diagnosis(houses, tmp_path):
    houses.loc[17, "age"] = np.nan
    learn, guard = house_learner(houses, [Categorify, Normalize]), NanGuard(diagnose=1, save_dir=tmp_path)
    learn.fit(3, cbs=guard)
    saved = load_incident(next(tmp_path.glob("*.pt")))
    replayed = saved.replay(learn.model, lambda model, batch: learn.loss_func(model(*batch[:2]), batch[2]))
    assert replayed == guard.incidents[0].diagnosis


def test_constant_column_standardised_by_hand(houses):
    houses["floors"] = 2.0
    numbers = ["area", "age", "floors"]
    houses[numbers] = (houses[numbers] - houses[numbers].mean()) / houses[numbers].std()
    learn = house_learner(houses, [Categorify])
    with pytest.raises(NonFiniteError, match=r"(?s)column floors.*every row") as caught:
        learn.fit(1, cbs=NanGuard("rollback"))
    assert "DropNanRows" not in str(caught.value)  # it would leave nothing to train on
    assert is_finite(learn.model)


def test_constant_column_under_fastais_normalize_is_healthy(houses):
    guard = NanGuard()
    house_learner(houses.assign(floors=2.0), [Categorify, FillMissing, Normalize]).fit(1, cbs=guard)
    assert guard.incidents == []


def test_collab_with_a_missing_rating():
    random = np.random.default_rng(0)
    ratings = pd.DataFrame(
        {name: random.integers(1, 6, 100) for name in ("user", "film", "rating")}, dtype=float
    )
    ratings.loc[31, "rating"] = np.nan
    dls = CollabDataLoaders.from_df(ratings, valid_pct=0.1, seed=0, bs=10)
    learn, guard = silenced(collab_learner(dls, n_factors=4, y_range=(0, 5.5))), NanGuard()
    learn.fit_one_cycle(4, cbs=guard)
    diagnosis = guard.incidents[0].diagnosis
    assert (diagnosis.phase, diagnosis.columns) == ("target", ("rating",))
    assert set(dls.train_ds.items.index[list(diagnosis.items)]) == {31}
    assert is_finite(learn.model)
