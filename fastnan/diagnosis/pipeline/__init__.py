"""Run a batch's items through the data pipeline again, and see where a value goes bad."""
