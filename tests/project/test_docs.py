"""The README and the manual, held against the product."""

import json
import re
from pathlib import Path

import yaml

import fastnan
from fastnan.demo.digits import make_learner

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
BLOCKS = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", README))


def test_readme_example_runs_and_prints_what_it_shows(caplog):
    exec(BLOCKS["python"], {"learn": make_learner()})
    assert caplog.messages[0].startswith(BLOCKS["text"])


def test_readme_commands_and_hook_exist():
    targets = re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text())
    assert {"demo", "test"} <= set(re.findall(r"make (\w+)", README)) <= set(targets)
    (hook,) = yaml.safe_load(BLOCKS["yaml"])["repos"][0]["hooks"]
    assert hook["id"] in [one["id"] for one in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())]


def test_readme_lists_every_page_by_its_title():
    titles = {
        f"nbs/{page.name}": "".join(json.loads(page.read_text())["cells"][0]["source"]).splitlines()[0][2:]
        for page in (ROOT / "nbs").glob("*.ipynb")
    }
    assert {path: title for title, path in re.findall(r"(?m)^\| \[(.+?)\]\((.+?)\)", README)} == titles


def test_api_page_shows_every_public_name():
    shown = re.findall(r"show_doc\((\w+)\)", (ROOT / "nbs" / "08_api.ipynb").read_text())
    assert sorted(shown) == sorted(dir(fastnan))
