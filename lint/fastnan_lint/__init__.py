"""A linter for NaN-prone code. Its interface is the `fastnan-lint` command; the modules are private."""
