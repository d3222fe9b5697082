"""What surrounds a file: its settings, the files beside it, and what git ignores."""
