"""Follow a value through a replay, back to where it began."""
