"""The contributors' page says that a rule is one new file. Follow it, in a copy of the linter."""

import json
import os
import re
import shutil
from pathlib import Path

import fastnan_lint

from tests.lint.command_harness import read, spawn, write

PAGE = Path(__file__).parents[3] / "nbs" / "14_contributing.ipynb"


def with_new_file(name, source):
    shutil.copytree(Path(fastnan_lint.__file__).parent, "copy/fastnan_lint")
    write(f"copy/fastnan_lint/rules/{name}", source)
    return {"env": os.environ | {"PYTHONPATH": os.path.abspath("copy")}}


def example():
    text = "".join(line for cell in json.loads(PAGE.read_text())["cells"] for line in cell["source"])
    return re.search(r"(?s)```python\n# rules/(nan\w+\.py)\n(.*?)```", text).groups()


def test_the_example_on_the_page_fires_and_can_be_explained_and_silenced():
    name, source = example()
    linter, code = with_new_file(name, source), name[:6].upper()
    write("a.py", "import torch\n\ndef f(u):\n    return torch.erfinv(u), u.erfinv()\n")
    assert spawn("a.py", "--select", code, **linter).out.count(f" {code} erfinv of `u`") == 2
    assert "Bad:" in spawn("--explain", code, **linter).out
    assert spawn("a.py", "--add-ignores", **linter).status == 0 and f"ignore[{code}]" in read("a.py")


def test_any_operation_can_be_watched():
    _, source = example()
    operations = '{"topk", "floor_divide", "Adadelta", "Softplus", "subtract"}'
    source = source.partition("def ")[0].replace('{"erfinv"}', operations)
    linter = with_new_file(
        "nan099_any.py", source + 'def check(step):\n    return Fault(step.name, None, "", MEDIUM)\n'
    )
    lines = ["x.topk(2)", "x // 2", "torch.optim.Adadelta(x)", "torch.nn.Softplus(2)", "x - 1"]
    for number, line in enumerate(lines):
        write(f"code/{number}.py", f"import torch\ndef f(x):\n    return {line}\n")
    assert spawn("code", **linter).out.count("NAN099") == len(lines)
