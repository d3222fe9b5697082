import re
import subprocess
import sys


def test_demo_shows_the_ruin_the_rescue_and_the_line(tmp_path):
    run = subprocess.run([sys.executable, "-m", "fastnan.demo"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    _, unguarded, guarded, linted = re.split(r"(?m)^\d\. ", run.stdout)
    assert "weights NaN" in unguarded
    assert float(re.search(r"accuracy ([\d.]+)%, weights finite", guarded)[1]) >= 90
    place = re.search(r"born in the forward pass of log, (digits\.py:\d+)", guarded)[1]
    assert f"{place}:" in linted and "NAN001" in linted
