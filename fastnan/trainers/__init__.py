"""Adapters from other trainers to the core. Each loads only with its own extra."""
