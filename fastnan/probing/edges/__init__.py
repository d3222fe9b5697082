"""The edges that data and training reach, as changes to the batch and the weights."""
