"""The torch-only names, in a process where fastai cannot be imported."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
sys.modules["fastai"] = sys.modules["fastcore"] = sys.modules["pandas"] = None
import torch
from fastnan import NanDetector, NonFiniteError, check_finite, diagnose, load_incident, probe, safe_closure

model, x = torch.nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [float("nan"), 0.0]])
assert diagnose(model, lambda model, batch: model(batch).sum(), x).rows == (1,)
assert probe(model, lambda model, batch: model(batch.log()).sum(), x[:1])[0].diagnosis.op == "log"
with NanDetector(model) as watch:
    assert not check_finite(model(x).sum(), model, raise_on_fail=False)
assert watch.first.nan_count == 1
assert safe_closure(lambda: torch.ones(()), model)() == 1
assert load_incident(sys.argv[1]).incident.diagnosis.cause
for name in ("NanGuard", "DropNanRows", "NanDetectorCallback", "find_nan_items"):
    try:
        exec(f"from fastnan import {name}")
    except ImportError as error:
        print(error)
"""


def test_torch_only_names_work_and_the_others_name_the_extra():
    fixture = min((Path(__file__).parent / "fixtures").glob("*.pt"))
    run = subprocess.run([sys.executable, "-c", SCRIPT, str(fixture)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("fastnan[fastai]") == 4
