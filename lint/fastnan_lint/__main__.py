"""`python -m fastnan_lint`."""

import sys

from fastnan_lint.cli import main

if __name__ == "__main__":
    sys.exit(main())
