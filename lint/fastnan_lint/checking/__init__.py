"""One file in, findings or new bytes out.

`checked_file.CheckedFile` checks a whole file. `session.Session` takes a running notebook cell by cell.
"""
