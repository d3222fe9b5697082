import pytest
from fastai.torch_core import set_seed


@pytest.fixture(autouse=True)
def seeded_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_seed(0)
