"""Print each lower bound in pyproject.toml as a pin, for `make test-oldest`."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = [need for name, needs in project["optional-dependencies"].items() if name != "dev" for need in needs]
for need in (*project["dependencies"], *extras):
    if ">=" in need:
        print(need.replace(">=", "=="))
    if need.startswith("lightning>="):  # the same code, under its other name
        print(f"pytorch-{need.replace('>=', '==')}")
