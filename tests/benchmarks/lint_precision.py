"""Draw 40 default findings from the installed fastai and torchvision, and score them by their labels.

The labels in lint_precision.tsv are model-labelled. "yes" means that the stated input makes a NaN or inf in
that operation's value or gradient. Lines that the draw holds and the table lacks are listed, to be labelled.
"""

import csv
import json
import random
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("fastai", "torchvision")
SEED, DRAWN = 0, 40
LABELS = Path(__file__).with_suffix(".tsv")


def findings():
    """Return (path within site-packages, line, column, code) of each default finding."""
    found = []
    for package in PACKAGES:
        folder = Path(find_spec(package).origin).parent
        command = [sys.executable, "-m", "fastnan_lint", "--output-format", "json", "."]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode not in (0, 1):
            sys.exit(run.stderr)
        found += [
            (f"{package}/{f['path']}", f["line"], f["column"], f["code"]) for f in json.loads(run.stdout)
        ]
    return sorted(found)


def labels():
    with LABELS.open() as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    return {(row["path"], int(row["line"]), int(row["column"]), row["code"]): row["verdict"] for row in rows}


if __name__ == "__main__":
    found, verdicts = findings(), labels()
    drawn = sorted(random.Random(SEED).sample(found, DRAWN))
    for finding in drawn:
        if finding not in verdicts:
            print("unlabelled", *finding, sep="\t")
    real = sum(verdicts.get(finding) == "yes" for finding in drawn)
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(f"{real} of {DRAWN} drawn from {len(found)} findings can fail: {real / DRAWN:.0%} ({versions})")
