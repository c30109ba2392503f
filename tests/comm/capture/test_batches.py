"""Calls that a library runs as one batch, as NCCL does for `batch_isend_irecv`, end when the batch does."""

import time

import pytest
import torch
from torch.distributed import ProcessGroup

import rankwise.comm as dist

CPU = torch.device("cpu")


def finished(group):
    """A handle that the logger has not seen, since a backend's own methods skip the dispatcher."""
    return group._get_backend(CPU).barrier()


def synchronous(group):
    finished(group).wait()


def broken(_group):
    raise RuntimeError("the batch failed")


def run_batch(close, waits):
    """Each row's count, untimed calls and time. gloo has no batches, so `close` stands in for their end."""
    ProcessGroup._start_coalescing = lambda group, device: None
    ProcessGroup._end_coalescing = lambda group, device: close(group)
    unwatched = ProcessGroup._end_coalescing
    dist.configure(enabled=True)
    group, other, peer = dist.group.WORLD, dist.new_group([0, 1]), 1 - dist.get_rank()
    group._start_coalescing(CPU)
    handles = [dist.isend(torch.ones(1), peer), dist.irecv(torch.ones(1), peer)]
    dist.all_reduce(torch.ones(1))
    dist.barrier(other)
    for handle in handles:
        handle.wait()
    before = figures()
    time.sleep(0.05)
    try:
        work = group._end_coalescing(CPU)
    except RuntimeError:
        work = None
    if work is not None and waits:
        work.wait()
    del work
    dist.configure(enabled=False)
    assert ProcessGroup._end_coalescing is unwatched
    return before, figures()


def figures():
    summary = dist.log_summary(return_dict=True, print_log=False)["summary"]
    return {
        name: (row["count"], row["untimed"], row["total_latency_ms"])
        for name, sizes in summary.items()
        for row in sizes.values()
    }


@pytest.mark.parametrize(
    ("close", "waits", "timed"),
    [(finished, True, True), (synchronous, False, True), (finished, False, False), (broken, False, False)],
)
def test_calls_in_a_batch_end_with_it(fresh_ranks, close, waits, timed):
    def run():
        dist.init_distributed()
        return run_batch(close, waits)

    for before, after in fresh_ranks(2).run(run):
        assert before.pop("barrier")[:2] == after.pop("barrier")[:2] == (1, 0)  # another group's call
        assert list(before.values()) == [(1, 1, 0)] * 3
        assert len(after) == 3
        for count, untimed, milliseconds in after.values():
            assert (count, untimed, milliseconds >= 50) == (1, not timed, timed)
