"""Draw 60 default findings from ten research projects, and score them by their labels.

    python -m tests.benchmarks.lint_precision FOLDER

FOLDER holds a checkout of each of `PROJECTS` at its commit, under the project's own name. The linter was not
tuned on them. The labels in lint_precision.tsv are model-labelled, by reading the code: REAL means that a
plausible input makes a NaN or inf there and that a maintainer would accept a guard, UNLIKELY that it is
possible only in theory, and FALSE that it is not. A finding that the table lacks is listed, to be labelled.
"""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

PROJECTS = {
    "cszn/KAIR": "fc1732f4a451",
    "facebookresearch/vissl": "09270ed25a6c",
    "ifzhang/FairMOT": "4aa62976bde6",
    "jindongwang/transferlearning": "f951df118885",
    "megvii-research/mdistiller": "a08d46f10d61",
    "OpenTalker/SadTalker": "cd4c0465ae0b",
    "POSTECH-CVLab/PyTorch-StudioGAN": "947b35e9835b",
    "pykt-team/pykt-toolkit": "f766468f1d30",
    "THUDM/CogDL": "281f47424d58",
    "tinkoff-ai/CORL": "6afec90484bb",
}
SEED, DRAWN = 0, 60
LABELS = Path(__file__).with_suffix(".tsv")


def findings(folder):
    """Return (path, line, column, code, confidence) of each default finding in the Python files."""
    names = [project.partition("/")[2] for project in PROJECTS]
    command = [
        sys.executable,
        "-m",
        "fastnan_lint",
        "--output-format",
        "json",
        "--exclude",
        "*.ipynb",
        *names,
    ]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not all((folder / name).is_dir() for name in names) or not run.stdout:
        sys.exit(run.stderr)
    return sorted(
        (f["path"], f["line"], f["column"], f["code"], f["confidence"]) for f in json.loads(run.stdout)
    )


def labels():
    with LABELS.open() as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    return {(row["path"], int(row["line"]), int(row["column"]), row["code"]): row["label"] for row in rows}


def share(listed, verdicts):
    for finding in listed:
        if finding[:4] not in verdicts:
            print("unlabelled", *finding, sep="\t")
    real = sum(verdicts.get(finding[:4]) == "REAL" for finding in listed)
    return f"{real} of {len(listed)} real ({real / max(len(listed), 1):.0%})"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder, verdicts = Path(sys.argv[1]), labels()
    found = findings(folder)
    files = (file for project in PROJECTS for file in (folder / project.partition("/")[2]).rglob("*.py"))
    lines = sum(file.read_bytes().count(b"\n") for file in files)
    drawn = sorted(random.Random(SEED).sample(found, DRAWN))
    print(f"{len(found)} findings in {lines:,} lines: {1000 * len(found) / lines:.2f} per 1,000")
    print("Drawn:", share(drawn, verdicts))
    print("Drawn, of high confidence:", share([f for f in drawn if f[-1] == "high"], verdicts))
    print("All of high confidence:", share([f for f in found if f[-1] == "high"], verdicts))
