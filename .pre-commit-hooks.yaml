- id: fastnan-lint
  name: fastnan-lint
  description: Find code that can produce NaN or inf, in Python files and notebooks
  entry: fastnan-lint --force-exclude
  language: python
  types_or: [python, jupyter]
  # The linter has its own process pool.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
