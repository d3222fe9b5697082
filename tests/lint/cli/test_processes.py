"""The process pool, and what happens when a run is cut short."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from fastnan_lint.checking import dispatch
from fastnan_lint.cli import pool

from tests.lint.command_harness import COMMAND, FIXABLE, FIXED, LOG, lint, read, spawn, write

FILLER = "".join(f"def g{number}(x):\n    return torch.relu(x) + {number}\n" for number in range(300))

needs_two_cores = pytest.mark.skipif(pool._usable_cores() < 2, reason="one core starts no pool")


def test_the_pool_gives_the_results_of_one_process():
    names = [f"m{number}.py" for number in range(8)]
    for number, name in enumerate(names):
        write(name, LOG + FILLER + "#" * 1000 * number)
    result = spawn()
    assert result == (1, "".join(lint(name).out for name in names), "")


@needs_two_cores
def test_a_worker_that_dies_costs_only_its_own_file(monkeypatch):
    test_process = os.getpid()

    def die_on_request(text):
        if "DIE" in text and os.getpid() != test_process:
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    monkeypatch.setattr(dispatch, "may_hold_finding", die_on_request)
    for name in "abcd":
        write(f"{name}.py", LOG + "#" * 30_000 + "DIE" * (name == "b"))
    result = lint()
    assert [line[:4] for line in result.out.splitlines()] == ["a.py", "c.py", "d.py"]
    assert result.err == "b.py: error: internal error: the process that was checking it died\n"


def test_an_internal_error_is_one_line(monkeypatch):
    monkeypatch.setattr(dispatch.Checker, "check", lambda *_, **__: 1 / 0)
    write("a.py", LOG)
    result = lint()
    assert result.status == 2 and result.err.startswith("a.py: error: internal error: ZeroDivisionError")
    assert result.err.count("\n") == 1


def limited_to(mebibytes):
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (mebibytes * 2**20,) * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce the limit")
@pytest.mark.parametrize("mebibytes", [30, 45, 250])
def test_a_memory_limit_is_named_when_it_stops_a_check(mebibytes):
    write("big.py", LOG + FILLER * 200)
    write("small.py", LOG)
    result = spawn("big.py", "small.py", preexec_fn=limited_to(mebibytes))
    assert result.status == 2 and "Traceback" not in result.err
    assert result.err.endswith(f"memory is limited to {mebibytes} MiB (see ulimit)\n")
    assert mebibytes < 250 or result.out.startswith("small.py:5:12: NAN001")


def test_a_memory_limit_that_is_enough_changes_nothing():
    assert spawn("-", stdin=LOG.encode(), preexec_fn=limited_to(200)) == spawn("-", stdin=LOG.encode())


def test_files_are_checked_where_no_process_can_be_started(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    for name in "abc":
        write(f"{name}.py", LOG + "#" * 30_000)
    assert lint().out.count("NAN001") == 3


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


@needs_two_cores
@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 143), (os.kill, signal.SIGKILL, -9)],
    ids=["ctrl-c", "terminate", "kill"],
)
def test_an_interrupted_run_leaves_no_worker_and_no_half_file(send, number, status):
    files = [write(f"m{number}.py", FIXABLE + FILLER) for number in range(200)]
    process = subprocess.Popen(
        [*COMMAND, "--fix"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    )
    wait_until(lambda: read(files[0]) == FIXED + FILLER)
    workers = psutil.Process(process.pid).children(recursive=True)
    send(process.pid, number)
    assert (process.communicate(timeout=60)[1], process.returncode) == (b"", status)
    assert workers
    wait_until(lambda: not any(map(is_running, workers)))
    assert {read(file) for file in files} == {FIXABLE + FILLER, FIXED + FILLER}
    if number != signal.SIGKILL:  # which leaves no time to remove a temporary file
        assert set(Path().iterdir()) == set(files)
