"""A linter for NaN-prone code. Its interface is the `fastnan-lint` command; the modules are private.

Imports point down this list, with no cycle between files or between folders:

    cli        arguments, the command, the pool of workers, output/
    project    configuration, discovery, gitignore, baseline, finding a module
    checking   one file in, findings or new bytes out
    rules      one file a rule, and fixing/, which their fixes are written with
    analysis   the abstract interpreter: what can each value be?
    sources    scripts and notebooks, parsing, limits, positions, edits, suppression
    findings   the records that a check reports
    catalogue  the rule codes, which `fastnan` reads too
"""
