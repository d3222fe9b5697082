"""What the rules write their fixes with: each reads a hazard, and proposes edits to the original text."""
