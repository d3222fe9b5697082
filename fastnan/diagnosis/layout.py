"""`Layout` lives with the other tools for batches."""

from fastnan.tensors.nested import Layout

__all__ = ["Layout"]
