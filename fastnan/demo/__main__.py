"""Run the demo."""

import logging
import subprocess
import sys

from fastnan import NanGuard
from fastnan.demo import digits

EPOCHS = 3


def fit(*callbacks: NanGuard) -> None:
    """Train from the same start, and print how it went."""
    learn = digits.make_learner()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(EPOCHS, 1e-2, cbs=list(callbacks))
    weights = "finite" if all(weight.isfinite().all() for weight in learn.model.parameters()) else "NaN"
    print(f"accuracy {learn.recorder.values[-1][-1]:.1%}, weights {weights}")


def main() -> None:
    """Show the three parts in turn."""
    logging.getLogger("fastnan").addHandler(logging.StreamHandler(sys.stdout))
    print(f"1. Unguarded: learn.fit_one_cycle({EPOCHS})\n")
    fit()
    print(f"\n2. Guarded: learn.fit_one_cycle({EPOCHS}, cbs=NanGuard())\n")
    fit(NanGuard())
    print("\n3. Without running anything: fastnan-lint digits.py\n", flush=True)
    subprocess.run(
        [sys.executable, "-m", "fastnan_lint", "--output-format", "full", digits.__file__], check=False
    )


if __name__ == "__main__":
    main()
