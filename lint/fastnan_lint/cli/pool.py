"""Running one function over many files: on all cores where that pays, and always on a deep stack."""

import gc
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fastnan_lint.cli.deep_stack import interrupts_deferred, memory_limit, run_deep

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Task = TypeVar("Task")
Result = TypeVar("Result")

# Below this much code, starting workers takes longer than they save.
_BYTES_PER_WORKER = 40_000
_MAX_WORKERS = 32


def run_all(
    work: Callable[[Task], Result],
    tasks: Sequence[Task],
    size_of: Callable[[Task], int],
    on_crash: Callable[[Task], Result],  # stands in for the result of a task that killed its process
) -> Generator[Result, None, None]:
    """Yield the result of each task, in no particular order. Closing the generator ends all workers."""
    workers = min(_usable_cores(), _MAX_WORKERS, len(tasks), sum(map(size_of, tasks)) // _BYTES_PER_WORKER)
    gc.freeze()  # what exists now is no garbage, and forked workers can go on sharing its pages
    # Big files first, so that no core is left with one at the end.
    waiting = deque(sorted(tasks, key=size_of, reverse=True))
    # Out of memory, libcst's parser aborts its process, so under a limit that must not be this one.
    if workers > 1 or memory_limit():
        yield from _run_in_workers(work, waiting, max(workers, 1), on_crash)
    yield from (run_deep(work, task) for task in waiting)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker(Generic[Task, Result]):
    """A process that has one task at a time, so that its death names the task."""

    def __init__(self, work: Callable[[Task], Result], others: Sequence["_Worker[Task, Result]"]) -> None:
        import multiprocessing

        # A forked worker inherits libcst, whose import takes as long as checking several files.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, far_end = context.Pipe()
        parent_ends = [worker.pipe for worker in (self, *others)]
        self._process = context.Process(target=_serve, args=(work, far_end, parent_ends))
        with far_end:
            self._process.start()

    def give(self, task: Task) -> None:
        self.task = task
        with suppress(OSError):  # a dead worker is noticed when its result is due
            self.pipe.send(task)

    def end(self) -> None:
        """Workers only read, so they can be ended at any moment."""
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _run_in_workers(
    work: Callable[[Task], Result], waiting: deque[Task], count: int, on_crash: Callable[[Task], Result]
) -> Generator[Result, None, None]:
    """Take tasks from `waiting`. Some stay there if no process can be started, as in some sandboxes."""
    from multiprocessing.connection import wait

    workers: list[_Worker[Task, Result]] = []
    try:
        while True:
            with suppress(OSError):
                while waiting and len(workers) < count:
                    with interrupts_deferred():  # a worker must not see Ctrl-C before it ignores it
                        workers.append(_Worker(work, workers))
                    workers[-1].give(waiting.popleft())
            if not workers:
                return
            ready = wait([worker.pipe for worker in workers])
            worker = next(worker for worker in workers if worker.pipe in ready)
            try:
                result, is_alive = worker.pipe.recv(), True
            except (EOFError, OSError):
                result, is_alive = on_crash(worker.task), False
            if is_alive and waiting:
                worker.give(waiting.popleft())
            else:
                worker.end()
                workers.remove(worker)
            yield result
    finally:
        for worker in workers:
            worker.end()


def _serve(work: Callable[[Task], Result], pipe: "Connection", parent_ends: Sequence["Connection"]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the parent reports a death, in one line
    for end in parent_ends:
        end.close()  # so that the pipe breaks, and this process ends, if the parent is killed
    while True:
        pipe.send(run_deep(work, pipe.recv()))
