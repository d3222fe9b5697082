"""Write the manual's page of rules from the rules themselves: `python -m tests.lint.rules.manual`."""

import json
from pathlib import Path

from fastnan_lint.rules import RULES

from tests.lint.source_harness import lint

PAGE = Path(__file__).parents[3] / "nbs" / "11_rules.ipynb"
TITLE = "# Rules\n\n> What fastnan-lint reports, with a failing and a mended example of each rule."
INTRODUCTION = """\
The linter works out the range of each value, and reports an operation whose operand can leave its domain.
Where the source shows how that happens, the finding names the line. Where it does not, the finding is of low
confidence, except for the log of an unknown tensor. [The linter](09_linter.ipynb) explains confidence.

One fault gives one finding, from the most specific rule. `fastnan-lint --explain NAN001` prints a rule in the
terminal. The test suite runs every example on this page in torch."""
TRUST = """\
## What counts as safe

| Code | Why it is not reported |
|---|---|
| `x / len(x)`, `x / cfg.steps` | Sizes and config scalars are trusted not to be 0. |
| `x / (n + eps)`, `n.clamp(min=self.floor)` | A constant floor is trusted, unless it rounds away. |
| `if n > 0: x / n`, `x[n > 0] / n[n > 0]` | Tests, asserts, early exits and masks narrow a range. |
| `n[n == 0] = 1` | A positive constant put in by a mask is trusted to replace the zeros. |
| `torch.nan_to_num(a / b)` | The result is patched. `--strict` still reports it if a gradient flows. |
| `sqrt` of squares that is only compared or shown | The slope at 0 matters only where a gradient flows. |
| `a / b` on Python numbers, `math.log` | These raise an error instead of giving NaN. |

Of a value whose making is out of sight, the linter knows only its annotation and its name: `eps` is a small
floor, `num_heads` is a size, `mask` is boolean. Such a name never proves an operand safe: `--strict` reports
`x / num_pos` on a parameter of that name."""


def overview():
    rows = [
        f"| {rule.code} | `{rule.name}` | {rule.summary} | {'strict' if rule.strict_only else 'default'} |"
        for rule in RULES.values()
    ]
    return "\n".join(["| Code | Name | Reports | Mode |", "|---|---|---|---|", *rows])


def section(rule):
    (finding,) = lint(rule.bad, strict=rule.strict_only)
    return "\n\n".join(
        [
            f"## {rule.code} {rule.name}",
            f"{rule.summary}.{' Only with `--strict`.' if rule.strict_only else ''}",
            rule.explanation,
            f"```python\n{rule.bad}```",
            f"```\nline {finding.line}: {finding.code} {finding.message}\n```",
            "Mended:",
            f"```python\n{rule.good}```",
        ]
    )


def markdown_cells():
    return [TITLE, INTRODUCTION, overview(), TRUST, *map(section, RULES.values())]


def write_page():
    cells = [
        {
            "cell_type": "markdown",
            "id": f"rules-{n}",
            "metadata": {},
            "source": text.splitlines(keepends=True),
        }
        for n, text in enumerate(markdown_cells())
    ]
    kernel = {"display_name": "python3", "language": "python", "name": "python3"}
    notebook = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    PAGE.write_text(json.dumps(notebook, indent=1) + "\n")


if __name__ == "__main__":
    write_page()
