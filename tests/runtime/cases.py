"""Load the tiny failing and healthy models in tests/cases."""

import importlib
from pathlib import Path

ROOT = Path(__file__).parents[1] / "cases"
FAILING = sorted(path.stem for path in (ROOT / "failing").glob("*.py"))
HEALTHY = sorted(path.stem for path in (ROOT / "healthy").glob("*.py"))


def load(name):
    return importlib.import_module(f"tests.cases.{'failing' if name in FAILING else 'healthy'}.{name}")


def culprit_line(case):
    """The number of the line marked as the one to blame, or None where the data is."""
    lines = Path(case.__file__).read_text().splitlines()
    return next((number for number, text in enumerate(lines, 1) if text.endswith("# culprit")), None)
