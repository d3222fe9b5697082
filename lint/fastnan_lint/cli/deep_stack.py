"""Running a function with room for the deepest syntax trees, within the memory that the process may use."""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

if sys.platform != "win32":
    import resource  # now, because loading it can fail once memory has run out

Task = TypeVar("Task")
Result = TypeVar("Result")

_MEBIBYTE = 2**20
# Enough for the deepest tree that `limits` lets through. Only the pages that are touched cost memory, but
# all of them count towards a limit, so the stack takes no more than a share of one.
_STACK_MEBIBYTES = 255
_SHARES_OF_A_LIMIT = 8
_RECURSION_LIMIT = 100_000


def memory_limit() -> int | None:
    """Return the mebibytes that `ulimit -v` or `ulimit -d` allows, if either is set."""
    if sys.platform == "win32":
        return None
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit // _MEBIBYTE for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def memory_remark() -> str:
    """Return what to add to a failure that a limit may explain."""
    limit = memory_limit()
    return f"; memory is limited to {limit:,} MiB (see ulimit)" if limit else ""


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def start_deep_thread(run: Callable[[], None]) -> threading.Thread:
    limit = memory_limit()
    mebibytes = min(_STACK_MEBIBYTES, limit // _SHARES_OF_A_LIMIT) if limit else _STACK_MEBIBYTES
    thread = threading.Thread(target=run, name="fastnan-lint", daemon=True)
    stack_size = threading.stack_size(mebibytes * _MEBIBYTE)
    try:
        with interrupts_deferred():  # the thread inherits this, so Ctrl-C wakes the one that waits
            thread.start()
    finally:
        threading.stack_size(stack_size)
    return thread


def run_deep(work: Callable[[Task], Result], task: Task) -> Result:
    """Run one task on a thread of its own."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            gc.collect(0)  # the previous task's tree
            results.append(work(task))
        except BaseException as error:
            errors.append(error)

    recursion_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    start_deep_thread(run).join()
    sys.setrecursionlimit(recursion_limit)
    if errors:
        raise errors[0]
    return results[0]
