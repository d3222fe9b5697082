"""Tensors and torch itself: finite checks, nested batches, snapshots, random state and ranks."""
