"""What surrounds a file: its settings, its baseline, the files beside it, and what git ignores."""
