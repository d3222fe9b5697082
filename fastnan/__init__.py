"""Survive NaNs in training, and find the line that made them."""
