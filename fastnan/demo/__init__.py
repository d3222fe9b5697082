"""A fit ruined by a real bug, the same fit guarded, and the linter on the bug: `python -m fastnan.demo`."""
