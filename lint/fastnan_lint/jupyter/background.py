"""Checking cells on a thread, so that the kernel can stop waiting, and deep trees have their stack."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from fastnan_lint.checking.session import Session
from fastnan_lint.cli.deep_stack import start_deep_thread
from fastnan_lint.findings import Finding, Place, Problem, SourceError

_SLICES = 10


class Cell(NamedTuple):
    number: int
    source: str
    is_reported: bool  # or only read, for what it defines


class BackgroundCheck:
    """Checks cells in the order given. What it finds arrives in `results`."""

    def __init__(self, new_session: Callable[[], Session]) -> None:
        self.results: SimpleQueue[Finding | Problem] = SimpleQueue()
        self._new_session = new_session
        self._session = new_session()
        self._read: list[Cell] = []
        self._tasks: SimpleQueue[Cell | threading.Event] = SimpleQueue()
        self._caught_up = threading.Event()
        self._caught_up.set()
        self._is_closed = False
        start_deep_thread(self._serve)

    def add(self, cell: Cell) -> None:
        self._tasks.put(cell)

    def wait(self, seconds: float) -> None:
        """Wait for the cells so far, unless an earlier wait ran out and its cells are still not done."""
        if self._caught_up.is_set():
            self._caught_up = threading.Event()
            self._tasks.put(self._caught_up)
            # In slices, so that a garbage collection, which stops this thread too, uses up only one.
            for _ in range(_SLICES):
                if self._caught_up.wait(seconds / _SLICES):
                    break

    def close(self) -> None:
        self._is_closed = True
        self._tasks.put(threading.Event())

    def _serve(self) -> None:
        while (task := self._tasks.get()) and not self._is_closed:
            if isinstance(task, Cell):
                self._check(task)
            else:
                task.set()

    def _check(self, cell: Cell) -> None:
        results: list[Finding | Problem] = []
        try:
            results += self._session.check(cell.number, cell.source)
            self._read.append(cell)
        except SourceError:
            pass  # the kernel has shown the syntax error itself
        except BaseException as error:  # a panic in libcst's parser is no `Exception`
            cause = (
                "it is too deeply nested"
                if isinstance(error, RecursionError)
                else f"internal error: {error!r}"
            )
            results.append(Problem("fastnan-lint", f"not checked: {cause}", Place(cell.number, 1, 1)))
            self._start_again()
        for result in results if cell.is_reported else ():
            self.results.put(result)

    def _start_again(self) -> None:
        """The analysis stopped halfway through a cell, so its state cannot be trusted."""
        self._session = self._new_session()
        try:
            for cell in self._read:
                self._session.check(cell.number, cell.source)
        except BaseException:
            self._session, self._read = self._new_session(), []
