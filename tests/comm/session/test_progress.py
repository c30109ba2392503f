"""What a thread's samples say of real code that works, polls or spins."""

import ctypes
import gc
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest

from rankwise._capture.stalls import progress
from rankwise._common.stacks import stacks_of


def batches(stop):
    for _ in iter(stop.is_set, True):
        time.sleep(0.005)


def one_operator(stop):
    while not stop.is_set():
        sum(range(10_000))


def polling(stop):
    for _ in range(2):  # as the training loop is around any hang
        while not stop.is_set():
            time.sleep(0.02)


def spinning(stop):
    while not stop.is_set():
        pass


def spinning_in_c(stop):
    """As a thread does that waits for a hung GPU."""
    for _ in range(2):
        ctypes.CDLL(None).pthread_spin_lock(ctypes.byref(stop.lock))


def blocked(stop):
    for _ in range(2):
        stop.wait()


def verdicts(program):
    """Of the main thread, from when it is surely in the program."""

    def sample():
        thread = progress.ThreadProgress(main := threading.main_thread(), progress.MainThread())
        while not any(own.code is program.__code__ for own in stacks_of([main])[main]):
            time.sleep(0.01)
        for _ in range(7):
            time.sleep(0.06)
            found.append(thread.sample(stacks_of([main])[main]))
        stop.set()
        ctypes.CDLL(None).pthread_spin_unlock(ctypes.byref(stop.lock))

    stop, found = threading.Event(), []
    stop.lock = ctypes.c_int()
    ctypes.CDLL(None).pthread_spin_init(ctypes.byref(stop.lock), 0)
    threading.Thread(target=sample).start()
    program(stop)
    return found[3:]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_work_is_told_from_polling_and_spinning(fresh_ranks):
    def run():
        programs = batches, one_operator, polling, spinning, spinning_in_c, blocked
        return {own.__name__: sum(map(bool, verdicts(own))) for own in programs}

    [counts] = fresh_ranks(1).run(run)
    assert [name for name, count in counts.items() if count] == ["batches", "one_operator"], counts


def test_a_child_process_at_work_is_progress(fresh_ranks):
    def run():
        progress._HELPERS_SHARE = 0.01  # on a busy machine the child gets little of a core
        helpers = progress.Helpers()
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
            time.sleep(1)
            while sum(psutil.Process(child.pid).cpu_times()[:2]) < 0.2:
                time.sleep(0.05)
            child.send_signal(signal.SIGSTOP)
            busy = helpers.sample()
            time.sleep(1)
            idle = helpers.sample()
            child.kill()
        return busy, idle

    assert fresh_ranks(1).run(run) == [("children", "")]


def test_a_sample_neither_keeps_nor_marks_a_frame():
    def step():
        tensor = threading.Event()
        seen.extend([weakref.ref(tensor), sys._getframe().f_trace])
        entered.set()
        leave.wait()
        seen.append(sys._getframe().f_trace)

    seen, entered, leave = [], threading.Event(), threading.Event()
    (thread := threading.Thread(target=step)).start()
    entered.wait()
    gc.disable()
    try:
        sampler = progress.ThreadProgress(thread, None)
        sampler.sample(stacks_of([thread])[thread])
        leave.set()
        thread.join()
        assert (seen[0](), seen[2]) == (None, seen[1])
    finally:
        gc.enable()
