"""The core of every guard, free of frameworks."""
