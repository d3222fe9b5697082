"""Automatic fixes: each reads a hazard and proposes edits to the original text."""
