"""The findings that a project knows of, and the file that holds them."""

import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from fastnan_lint.catalogue import Code
from fastnan_lint.findings import Signature, SourceError, UsageError
from fastnan_lint.project.baseline_format import Entries, dump, load
from fastnan_lint.project.patterns import relative_to
from fastnan_lint.sources.files import Stamp, create_file, replace_file, stamp_of


def _portable(path: str) -> str:
    """Spell a path as every platform does."""
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


class Baseline:
    """Paths in it start at its own folder. Raises `UsageError` if it is damaged."""

    def __init__(self, path: str, *, may_be_new: bool) -> None:
        self.path = path
        self._folder = os.path.realpath(os.path.dirname(path))
        self._may_be_new = may_be_new
        self._entries, _ = self._read()
        self._recorded: Entries = {}

    def known_in(self, file: str) -> tuple[Signature, ...]:
        return tuple(self._entries.get(self._name(file), ()))

    def unmatched_in(self, file: str, recognised: Iterable[tuple[Signature, Signature]]) -> list[Signature]:
        return list((Counter(self.known_in(file)) - Counter(entry for entry, _ in recognised)).elements())

    def record(
        self,
        file: str,
        found: Iterable[Signature],
        recognised: Sequence[tuple[Signature, Signature]],  # each entry that still holds, and as what
        *,
        is_complete: bool,
    ) -> None:
        """Note what a file now holds. An entry goes only if the check could have found it, and did not."""
        unmatched = self.unmatched_in(file, recognised)
        kept = [entry for entry in unmatched if not is_complete or entry.code not in list(Code)]
        self._recorded[self._name(file)] = [*found, *(current for _, current in recognised), *kept]

    def save(self, searched: Sequence[str]) -> int:
        """Write what was recorded, drop files that left the `searched` folders, and count the entries."""
        searched = [os.path.realpath(folder) for folder in searched]
        try:
            os.makedirs(self._folder, exist_ok=True)
            with _locked(self._folder):
                before, stamp = self._read()  # again, because pre-commit may run several of us at once
                kept = {name: own for name, own in before.items() if not self._is_gone(name, searched)}
                after = kept | self._recorded
                if stamp is None:
                    create_file(self.path, dump(after))
                elif dump(after) != dump(before) or not stamp[0]:  # else it keeps an editor's layout
                    replace_file(self.path, dump(after), stamp)
        except OSError as error:
            raise UsageError(f"{self.path}: cannot be written: {error.strerror}") from None
        return sum(map(len, after.values()))

    def _name(self, file: str) -> str:
        path = os.path.realpath(file)
        with suppress(ValueError):  # it is on another drive
            path = os.path.relpath(path, self._folder)
        return _portable(os.fsencode(path).decode(errors="surrogateescape"))  # whatever the locale

    def _is_gone(self, name: str, searched: Sequence[str]) -> bool:
        path = os.path.normpath(os.path.join(self._folder, name))
        return any(relative_to(path, folder) for folder in searched) and not os.path.lexists(path)

    def _read(self) -> tuple[Entries, Stamp | None]:
        try:
            with open(self.path, "rb") as stream:
                stamp, data = stamp_of(os.fstat(stream.fileno())), stream.read()
            stored = {} if self._may_be_new and not data else load(data)
        except FileNotFoundError:
            if self._may_be_new:
                return {}, None
            raise UsageError(f"{self.path}: no such baseline; --write-baseline creates it") from None
        except OSError as error:
            raise UsageError(f"{self.path}: cannot be read: {error.strerror}") from None
        except SourceError as error:
            raise UsageError(f"{self.path}: {error}") from None
        entries: Entries = {}
        for name, own in stored.items():
            entries.setdefault(_portable(name), []).extend(own)
        return entries, stamp


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Where there are no locks, `replace_file` still refuses a file that changed since it was read."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
