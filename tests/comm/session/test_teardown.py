"""A DDP model can be freed just after its gloo group was destroyed. Alone, torch 2.13 can deadlock there."""

import gc
import hashlib
import threading

import pytest
import torch
import torch.distributed


@pytest.mark.parametrize("way", ["ours", "ours, of one group", "torch's, while logging"])
def test_a_model_is_freed_while_gloo_is_still_releasing_a_call(fresh_ranks, way):
    def run():
        import rankwise.comm

        rankwise.comm.configure(enabled="logging" in way)
        dist = torch.distributed
        dist.init_process_group("gloo")
        group, signals = dist.new_group() if "group" in way else None, dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
        ended = threading.Event()

        def stay_busy(_):  # as a thread that has lost its core does: it can run, and will need the GIL
            ended.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)

        # Rank 1 joins the call last, so that rank 0's callback runs on gloo's thread.
        if rank := dist.get_rank():
            dist.barrier(signals)
        dist.all_reduce(torch.ones(4), group=group, async_op=True).get_future().add_done_callback(stay_busy)
        if not rank:
            dist.barrier(signals)
        ended.wait()
        (rankwise.comm if "ours" in way else dist).destroy_process_group(group)
        del group, model
        gc.collect()
        return dist.is_initialized()

    assert fresh_ranks(2).run(run, timeout=60) == ["group" in way] * 2
