"""Replay a failed batch, and say where its fatal value was born."""
