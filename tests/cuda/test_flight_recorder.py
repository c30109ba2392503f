"""The report on NCCL's own flight recorder dumps, from jobs that ran without the logger."""

import time

import pytest
import torch
import torch.distributed as dist

from support import cuda_jobs, dumps
from support.cuda import own_cards, report

pytestmark = pytest.mark.cuda


def problems_in(folder, files):
    """Of the dumps in each of that folder's forms, once all are written."""
    deadline = time.monotonic() + 120
    while sum(path.stat().st_size > 0 for path in folder.glob("*/trace_*")) < files:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return {form.name: report(form)["problems"] for form in folder.iterdir()}


@own_cards(3)
def test_a_wait_is_followed_through_batches_and_groups_to_the_absent_rank(job, tmp_path):
    def program():
        rank, pair = dist.get_rank(), dist.new_group([1, 2], group_desc="experts")
        tensors = [torch.ones(4, device="cuda") for _ in range(3)]

        def exchange():
            sides = (dist.isend, tensors[0], (rank + 1) % 3), (dist.irecv, tensors[1], (rank - 1) % 3)
            return dist.batch_isend_irecv([dist.P2POp(*side) for side in sides])

        dist.barrier()
        for work in exchange():
            work.wait()
        if rank:
            dist.all_reduce(tensors[2], group=pair)
        torch.cuda.synchronize()
        if rank == 0:
            dumps.kept = dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensors[0], 1)])
        if rank == 1:
            dist.all_reduce(tensors[2], group=pair)
        dumps.write_real(tmp_path / "dumps", "nccl")
        time.sleep(200)

    job(program, size=3, logged=False, wait=False)
    for form, [problem] in problems_in(tmp_path / "dumps", 12).items():
        assert (problem["kind"], problem["ranks"]) == ("missing", [2]), form
        assert "all_reduce #2 (16.0 B of float32) in group experts" in problem["message"]


@own_cards(2)
def test_the_dumps_of_a_timeout_tell_a_stuck_gpu_or_say_that_they_cannot(job, tmp_path):
    (folder := tmp_path / "dumps" / "timeout").mkdir(parents=True)
    options = {"TORCH_FR_DUMP_TEMP_FILE": folder / "trace_", "TORCH_NCCL_ENABLE_TIMING": 1}
    job(cuda_jobs.stuck_gpu, logged=False, wait=False, timeout=8, **options)
    [problem] = problems_in(folder.parent, 2)["timeout"]
    if torch.__version__ < (2, 15):
        assert (problem["kind"], problem["ranks"]) == ("device", [1])
    else:
        assert (problem["kind"], problem["ranks"]) == ("deadlock", [0, 1])
        assert "cannot tell" in problem["message"]
    assert any("in stuck_gpu" in frame for frame in problem["stacks"][0]["frames"])
