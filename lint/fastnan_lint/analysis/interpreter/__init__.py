"""The abstract interpreter: `machine` is its memory, and the others give syntax its meaning."""
