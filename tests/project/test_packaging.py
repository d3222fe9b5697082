"""The built wheel, unpacked outside the checkout."""

import configparser
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_wheel_is_whole_light_and_lints(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", str(tmp_path), str(ROOT)]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    for package in (ROOT / "fastnan", ROOT / "lint" / "fastnan_lint"):
        sources = {
            path.relative_to(package.parent) for path in package.rglob("*.py") if path.stem != "_modidx"
        }
        assert all((site / path).exists() for path in [*sources, Path(package.name, "py.typed")])
    distribution = PathDistribution(next(site.glob("*.dist-info")))
    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini")
    assert distribution.version == settings["DEFAULT"]["version"]
    assert not [need for need in distribution.requires if "extra ==" not in need and "torch" in need]

    (site / "loss.py").write_text("import torch\n\ndef loss(x):\n    return torch.log(x.relu())\n")
    (script,) = distribution.entry_points.select(name="fastnan-lint")
    code = (
        "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; import fastnan\n"
        f"import {script.module} as cli; assert {str(site)!r} in cli.__file__; sys.exit(cli.{script.attr}())"
    )
    run = subprocess.run([sys.executable, "-c", code, "loss.py"], cwd=site, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()[:2]) == (1, ["loss.py:4:12:", "NAN001"]), run.stderr
