import os
from pathlib import Path

import pytest

from tests.lint.command_harness import LOG, lint, notebook, paths, write


def test_a_walk_finds_scripts_and_notebooks_in_a_stable_order():
    for name in ("b.py", "a/z.py", ".hidden/c.py", "notes.txt", "script", "._b.py"):
        write(name, LOG)
    write("a/nb.ipynb", notebook(LOG))
    assert paths() == [".hidden/c.py", "a/nb.ipynb", "a/z.py", "b.py"]
    assert paths("b.py", "a", ".hidden") == paths()


def test_a_named_file_is_checked_whatever_its_extension():
    write("script", LOG)
    write("nb.json", notebook(LOG))
    assert paths("script", "nb.json") == ["nb.json", "script"]


@pytest.mark.parametrize("folder", [".venv", "x/.ipynb_checkpoints", "my-env", "conda-env"])
def test_environments_and_checkpoints_are_left_out_unless_named(folder):
    write("my-env/pyvenv.cfg", "")
    write("conda-env/conda-meta/history", "")
    name = f"{folder}/lib/a.py"
    write(name, LOG)
    assert paths() == paths("--force-exclude", name) == []
    assert paths(name) == paths(folder) == [name]


def test_a_named_folder_inside_an_ignored_one_is_checked_whole():
    Path(".git").mkdir()
    write(".gitignore", ".venv/\nmodels/\n")
    write(".venv/.gitignore", "*\n")
    write(".venv/lib/site-packages/pkg/models/a.py", LOG)
    assert paths(".venv/lib/site-packages/pkg") == [".venv/lib/site-packages/pkg/models/a.py"]


def test_each_file_is_checked_once_and_links_to_folders_are_not_followed():
    write("src/b.py", LOG)
    Path("src/a.py").symlink_to("b.py")
    Path("src/loop").symlink_to("..")
    assert paths(".", "src", "./src/../src/b.py") == ["src/b.py"]


def test_a_pipe_is_passed_over_and_a_dangling_link_is_reported():
    os.mkfifo("pipe.py")
    Path("gone.py").symlink_to("nowhere")
    assert lint() == (2, "", "gone.py: error: cannot be read: No such file or directory\n")
