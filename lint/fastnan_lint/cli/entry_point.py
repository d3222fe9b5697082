"""The entry point: signals, streams and exit codes around the command."""

import errno
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from fastnan_lint.cli.deep_stack import memory_remark

_ERROR = 2


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which gets the same clean-up as Ctrl-C."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run `fastnan-lint` and return its exit code: 0 clean, 1 findings, 2 error."""
    try:
        with _termination_as_exception(), _collector_paused(is_whole_process=argv is None):
            return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt as interruption:
        # Workers and temporary files are gone by now. A normal exit could crash a thread that is mid-parse.
        os._exit(128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT))
    except Exception as error:  # left to Python, it would exit with 1, which means findings
        cause = "out of memory" if isinstance(error, MemoryError) else f"internal error: {error!a}"
    print(f"fastnan-lint: error: {cause}{memory_remark()}", file=sys.stderr)
    return _ERROR


def _run(argv: Sequence[str]) -> int:
    # Imported here, so that Ctrl-C during the imports prints no traceback either.
    from fastnan_lint.cli.arguments import parse_arguments
    from fastnan_lint.cli.command import run_command
    from fastnan_lint.cli.output.escaping import printable
    from fastnan_lint.findings import UsageError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = run_command(parse_arguments(argv))
        sys.stdout.flush()
    except (UsageError, OSError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise MemoryError from None
        if not isinstance(error, BrokenPipeError):  # as after `| head`, which needs no comment
            print(f"fastnan-lint: error: {printable(str(error))}", file=sys.stderr)
        _drop_unwritable_output()
        return _ERROR
    return status


def _drop_unwritable_output() -> None:
    """Keep Python from failing on the same output again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _collector_paused(*, is_whole_process: bool) -> Iterator[None]:
    """Imports and trees only grow, so collecting meanwhile is wasted time. `pool` collects between files."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if is_whole_process:
            gc.freeze()  # or the exit would free every object one by one
        else:
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def _termination_as_exception() -> Iterator[None]:
    def terminate(number: int, frame: FrameType | None) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
