"""Running one function over many files: on all cores where that pays, and always on a deep stack."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

# Enough for the deepest tree that `limits` lets through. Only the pages that are touched cost memory.
_STACK_SIZE = 255 * 2**20
_RECURSION_LIMIT = 100_000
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
    if workers < 2:
        yield from (_run_deep(work, task) for task in tasks)
        return
    # Big files first, so that no core is left with one at the end.
    unfinished = yield from _run_in_workers(work, sorted(tasks, key=size_of, reverse=True), workers)
    while unfinished:
        # A worker died. With only one, the first task left unfinished is the one that kills it.
        unfinished = yield from _run_in_workers(work, unfinished, 1)
        if unfinished:
            yield on_crash(unfinished.pop(0))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_in_workers(
    work: Callable[[Task], Result], tasks: Sequence[Task], workers: int
) -> Generator[Result, None, list[Task]]:
    """Yield results, and return the tasks that have none because a worker died."""
    import multiprocessing
    from concurrent.futures import as_completed
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # A forked worker inherits libcst, whose import takes as long as checking several files.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    bystanders = set(multiprocessing.active_children())
    unfinished = dict(enumerate(tasks))
    try:
        executor = ProcessPoolExecutor(workers, context, initializer=_start_worker)
    except (OSError, NotImplementedError):  # some sandboxes have no semaphores
        yield from (_run_deep(work, task) for task in tasks)
        return []
    try:
        with _interrupts_deferred():  # a worker must not see Ctrl-C before it has learnt to ignore it
            numbers = {executor.submit(_run_deep, work, task): number for number, task in unfinished.items()}
        for future in as_completed(numbers):
            number = numbers.pop(future)
            if not isinstance(future.exception(), BrokenProcessPool):
                del unfinished[number]
                yield future.result()
    except BrokenProcessPool:
        pass
    except BaseException:
        # Workers only read, so they can be ended at any moment.
        for worker in set(multiprocessing.active_children()) - bystanders:
            worker.kill()
            worker.join()
        executor.shutdown(wait=False)
        raise
    executor.shutdown()
    return list(unfinished.values())


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.disable()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_deep(work: Callable[[Task], Result], task: Task) -> Result:
    """Run one task on a thread with room for deep trees."""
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
    stack_size = threading.stack_size(_STACK_SIZE)
    thread = threading.Thread(target=run, daemon=True)
    with _interrupts_deferred():  # the thread inherits this, so Ctrl-C wakes the one that waits
        thread.start()
    thread.join()
    threading.stack_size(stack_size)
    sys.setrecursionlimit(recursion_limit)
    if errors:
        raise errors[0]
    return results[0]
