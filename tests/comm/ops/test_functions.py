"""Every function of the comm layer gives the right values on three real ranks, and explains misuse."""

import subprocess
import sys
import warnings
from datetime import timedelta

import pytest
import torch

import rankwise.comm as dist


def every_collective(async_op):
    """Rank r contributes r + 1, so a sum over three ranks is 6."""
    rank, seen = dist.get_rank(), {}
    mine = float(rank + 1)

    def run(name, output, *args, **options):
        work = getattr(dist, name)(*args, async_op=async_op, **options)
        assert (work is not None) == async_op, name
        if async_op:
            work.wait()
        seen[name] = torch.cat(output).tolist() if isinstance(output, list) else output.tolist()

    def own(count=1):
        return torch.full((count,), mine)

    def blanks(count=1):
        return [torch.zeros(count) for _ in range(3)]

    parts = torch.arange(3.0) + 10 * rank
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run("all_reduce", t := own(), t)
        run("inference_all_reduce", t := own(), t, op=dist.ReduceOp.MAX)
        run("all_reduce_coalesced", t := [own(), own(2)], t)
        run("reduce", t := own(), t, 2, dist.ReduceOp.PRODUCT)
        run("broadcast", t := own(), t, 1)
        run("all_gather", t := blanks(), t, own())
        run("all_gather_into_tensor", t := torch.zeros(3), t, own())
        run("allgather_fn", t := torch.zeros(3), t, own())
        run("all_gather_coalesced", t := [torch.zeros(3), torch.zeros(3)], t, [own(), -own()])
        run("reduce_scatter", t := torch.zeros(1), t, list(parts.split(1)))
        run("reduce_scatter_tensor", t := torch.zeros(1), t, parts)
        run("reduce_scatter_fn", t := torch.zeros(1), t, parts)
        run("all_to_all_single", t := torch.zeros(3), t, parts)
        run("all_to_all", t := blanks(), t, list(parts.split(1)))
        run("gather", t := blanks(), own(), t if rank == 1 else None, 1)
        run("scatter", t := torch.zeros(1), t, list(parts.split(1)) if rank == 2 else None, 2)
        run("barrier", torch.zeros(0))
    return seen, dist.get_logged_comm_ops()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("logged", [False, True])
def test_collectives_give_the_right_values_under_their_own_names(ranks, async_op, logged):
    job = ranks(3)
    job.run(lambda: dist.configure(enabled=logged))
    for rank, (seen, names) in enumerate(job.run(every_collective, async_op)):
        scattered, exchanged = [30 + 3 * rank], [rank, 10 + rank, 20 + rank]
        reduced = seen.pop("reduce")
        assert rank != 2 or reduced == [6]
        assert seen == {
            "all_reduce": [6],
            "inference_all_reduce": [3],
            "all_reduce_coalesced": [6, 6, 6],
            "broadcast": [2],
            **dict.fromkeys(["all_gather", "all_gather_into_tensor", "allgather_fn"], [1, 2, 3]),  # noqa: RUF024
            "all_gather_coalesced": [1, 2, 3, -1, -2, -3],
            **dict.fromkeys(["reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_fn"], scattered),
            **dict.fromkeys(["all_to_all", "all_to_all_single"], exchanged),
            "gather": [1, 2, 3] if rank == 1 else [0, 0, 0],
            "scatter": [20 + rank],
            "barrier": [],
        }
        expected = {*seen, "reduce"} - {"inference_all_reduce", "all_reduce_coalesced"}
        assert set(names) == (expected if logged else set())


def test_objects_and_monitored_barriers_work_and_are_logged(ranks):
    def run():
        dist.configure(enabled=True)
        gathered, sent = [None] * 3, [{"from": dist.get_rank()}]
        dist.all_gather_object(gathered, "x" * dist.get_rank())
        dist.broadcast_object_list(sent, src=2)
        dist.monitored_barrier(timeout=timedelta(seconds=60))
        return gathered, sent, set(dist.get_logged_comm_ops())

    names = {"all_gather_object", "broadcast_object_list", "monitored_barrier"}
    assert ranks(3).run(run) == [(["", "x", "xx"], [{"from": 2}], names)] * 3


def test_messages_go_round_a_ring(ranks):
    def run():
        dist.configure(enabled=True)
        rank = dist.get_rank()
        after, before = (rank + 1) % 3, (rank - 1) % 3
        mine, got = torch.tensor([rank]), [torch.tensor([-1]) for _ in range(4)]
        work = dist.isend(mine, after, tag=7)
        sender = dist.recv(got[0], tag=7)
        work.wait()
        work = dist.irecv(got[1], before)
        dist.send(mine, after)
        work.wait()
        for at, kinds in ((2, dist), (3, torch.distributed)):
            entries = [kinds.P2POp(kinds.isend, mine, after), dist.P2POp(kinds.irecv, got[at], before)]
            for work in dist.batch_isend_irecv(entries):
                work.wait()
        rows = dist.log_summary(return_dict=True, print_log=False)["summary"]
        return (
            sender,
            torch.cat(got).tolist(),
            {name: (row[8]["count"], row[8]["untimed"]) for name, row in rows.items()},
        )

    counts = {"isend": (1, 0), "recv": (1, 0), "irecv": (1, 0), "send": (1, 0), "batch_isend_irecv": (4, 0)}
    assert ranks(3).run(run) == [(before, [before] * 4, counts) for before in (2, 0, 1)]


def test_groups_know_their_members(ranks):
    def run():
        group = dist.new_group([0, 2])
        mesh = dist.initialize_mesh_device((3, 1), ("data", "tensor"))
        facts = [dist.get_rank(group), dist.get_world_size(group), dist.get_local_rank(), mesh["data"].size()]
        if dist.get_rank() != 1:
            facts += [
                dist.get_all_ranks_from_group(group),
                dist.get_global_rank(group, 1),
                dist.get_backend(group),
            ]
        assert dist.get_world_group() is dist.group.WORLD
        return facts

    member = [[0, 2], 2, "gloo"]
    assert ranks(3).run(run) == [[0, 2, 0, 3, *member], [-1, -1, 1, 3], [1, 2, 2, 3, *member]]


def test_a_rank_outside_the_group_gets_one_sentence(ranks):
    def run():
        group, tensor, messages = dist.new_group([0, 2]), torch.ones(1), []
        attempts = [
            lambda: dist.broadcast(tensor, 3),
            lambda: dist.send(tensor, -1),
            lambda: dist.P2POp(dist.irecv, tensor, 9),
            lambda: dist.new_group([0, 5]),
            lambda: dist.recv(tensor, dist.get_rank()),
            lambda: dist.reduce(tensor, 1, group=group),
        ]
        for attempt in attempts:
            with pytest.raises(ValueError) as caught:  # noqa: PT011
                attempt()
            messages.append(str(caught.value))
        return messages

    first, outsider, _ = ranks(3).run(run)
    for message, fact in zip(
        first, ("src=3", "dst=-1", "peer=9", "rank=5", "own rank", "ranks 0 and 2"), strict=True
    ):
        assert fact in message
        assert "\n" not in message
    assert "ranks 0-2" in first[0]
    assert outsider[-1] == "reduce() was called on rank 1, which is not in the group."


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: dist.all_reduce(torch.ones(1)),
        lambda: dist.broadcast(torch.ones(1), 0),
        lambda: dist.all_gather_object([None], 1),
        lambda: dist.all_reduce_coalesced([torch.ones(1)]),
        lambda: dist.recv(torch.ones(1)),
        dist.barrier,
        dist.get_rank,
    ],
)
def test_a_call_before_start_up_says_what_to_do(attempt):
    with pytest.raises(
        RuntimeError, match=r"^\w+\(\) needs a running job: call rankwise.comm.init_distributed"
    ):
        attempt()


def test_other_names_come_from_torch():
    assert dist.gather_object is torch.distributed.gather_object
    with pytest.raises(AttributeError, match="al_reduce"):
        dist.al_reduce  # noqa: B018


def test_plain_python_is_a_job_of_one_rank_that_can_start_again(fresh_ranks):
    def run():
        import os

        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        os.environ.update(MASTER_ADDR="127.0.0.9", MASTER_PORT="1")
        dist.configure(enabled=True)
        for _ in range(2):
            dist.init_distributed()
            dist.all_reduce(torch.ones(1))
            summary = dist.log_summary(show_straggler=True, return_dict=True)
            dist.destroy_process_group()
        return summary, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], dist.is_initialized()

    [(summary, *rest)] = fresh_ranks(1).run(run)
    assert rest == ["127.0.0.9", "1", False]
    assert summary["summary"]["all_reduce"][4]["count"] == 2
    assert summary["stragglers"]["message"] == "No straggler: the job has one rank."


def test_a_group_that_torch_started_is_adopted(fresh_ranks):
    def run():
        torch.distributed.init_process_group("gloo")
        world = torch.distributed.group.WORLD
        dist.init_distributed()
        dist.all_reduce(total := torch.ones(1))
        return dist.get_world_group() is world, total.item()

    assert fresh_ranks(2).run(run) == [(True, 2)] * 2


def test_a_bad_world_size_gets_one_sentence(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "abc")
    with pytest.raises(ValueError, match=r"^WORLD_SIZE.*abc[^\n]*$"):
        dist.init_distributed()


def test_the_light_parts_do_not_import_torch():
    code = (
        "import sys, rankwise; assert not {'numpy', 'torch', 'psutil'} & set(sys.modules);"
        "import rankwise.logging, rankwise.cli._report, rankwise.cli._demo; rankwise.get_accelerator;"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
