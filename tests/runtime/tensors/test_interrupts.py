import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastnan.tensors.interrupts import uninterrupted


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_waits_for_the_outermost_block():
    done = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        done.append(True)
    assert done and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_other_threads_may_use_it():
    def work():
        with uninterrupted():
            return "done"

    with ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() == "done"
