"""`%load_ext fastnan_lint`. It uses only the shell that it is given, so IPython is no dependency."""
