"""Bytes to and from the disk."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import BinaryIO

from fastnan_lint.findings import SourceError
from fastnan_lint.sources.limits import MAX_CODE_SIZE, MAX_NOTEBOOK_SIZE, MEGABYTE

# Tells whether a file has changed: its size, and when it was last written.
Stamp = tuple[int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def may_be_notebook(name: str, data: bytes) -> bool:
    """Go by the extension, and by the content where the extension says nothing."""
    extension = os.path.splitext(name)[1].lower()
    if extension in (".ipynb", ".py"):
        return extension == ".ipynb"
    head = data[:MEGABYTE].lstrip(b"\xef\xbb\xbf \t\r\n")
    return head.startswith(b"{") and (b'"cells"' in head or b'"nbformat"' in head)


def read_stream(stream: BinaryIO, name: str) -> bytes:
    """Read to the end, or to just past the limit for code."""
    data = stream.read(MAX_CODE_SIZE + 1)
    if len(data) <= MAX_CODE_SIZE or not may_be_notebook(name, data):
        return data
    pieces, size = [data], len(data)
    while piece := stream.read(16 * MEGABYTE):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_NOTEBOOK_SIZE:
            raise SourceError(f"too large: the limit for a notebook is {MAX_NOTEBOOK_SIZE // MEGABYTE:,} MB")
    return b"".join(pieces)


def read_file(path: str) -> tuple[bytes, Stamp]:
    try:
        with open(path, "rb") as stream:
            status = os.fstat(stream.fileno())
            return read_stream(stream, path), stamp_of(status)
    except OSError as error:
        raise SourceError(f"cannot be read: {error.strerror}") from None


def replace_file(path: str, data: bytes, stamp: Stamp | None) -> None:
    """Write atomically, through symlinks and with the same permissions. Raise `OSError` to leave it alone."""
    import shutil

    target = os.path.realpath(path)
    if not os.path.isfile(target):
        raise OSError(errno.EINVAL, "not a regular file")
    if not os.access(target, os.W_OK):  # a rename would ignore the file's own permissions
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    with _staged(target, data, mode=0o600) as temporary:
        status = os.stat(target)
        if stamp_of(status) != stamp:
            raise OSError(errno.EBUSY, "it changed while it was being checked")
        if hasattr(os, "chown"):
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(temporary, *owner)
        shutil.copystat(target, temporary)
        os.utime(temporary)


def create_file(path: str, data: bytes) -> None:
    """Write a new file atomically."""
    target = os.path.realpath(path)
    with _staged(target, data, mode=0o666):
        if os.path.exists(target):
            raise OSError(errno.EEXIST, "another program has just created it")


@contextlib.contextmanager
def _staged(target: str, data: bytes, mode: int) -> Iterator[str]:
    """Yield a temporary file that holds `data`, and then move it to `target`."""
    temporary = os.path.join(os.path.dirname(target), f".fastnan-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        yield temporary
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
