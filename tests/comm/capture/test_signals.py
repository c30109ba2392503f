"""What a signal's handler raises reaches the program, wherever in the logger the signal lands."""

import gc
import signal
import time

import pytest
import torch

import rankwise.comm as dist
from rankwise._capture.collector import Collector


class Preempted(Exception):
    pass


def collect():
    gc.collect(0)


@pytest.mark.parametrize("exception", [KeyboardInterrupt, Preempted])
@pytest.mark.parametrize("work", [collect, lambda: dist.all_reduce(torch.ones(1))])
def test_none_is_swallowed(fresh_ranks, exception, work):
    def run():
        dist.init_distributed()
        dist.configure(enabled=True)
        work()
        sent = caught = 0

        def handler(*_):
            nonlocal sent
            sent += 1
            raise exception

        signal.signal(signal.SIGALRM, handler)
        for turn in range(1, 101):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while sent < turn:
                    for _ in range(200):
                        work()
                    time.sleep(0)  # a signal that a library's thread took is seen only once the GIL is let go
            except exception:
                caught += 1
        return caught

    assert fresh_ranks(1).run(run) == [100]


def test_the_collectors_time_is_measured_once():
    collector, began = Collector(), time.perf_counter_ns()
    collector.start()
    gc.collect()
    collector.stop()
    assert 0 < (total := collector.total_ns()) <= time.perf_counter_ns() - began
    gc.collect()
    assert collector.total_ns() == total
