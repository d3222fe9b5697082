"""A fit ruined by a real bug, the fit guarded, and the bug found beforehand: `python -m fastnan.demo`."""
