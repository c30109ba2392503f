"""Random collectives, groups, threads, resets and summaries, with every value and count checked."""

import os
import random
import threading
from collections import Counter

import pytest
import torch

import rankwise.comm as dist
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._storage.reader import read_run
from support.backend_jobs import BACKENDS, unstarted

ROUNDS = 4000 if os.environ.get("RANKWISE_THOROUGH") else 120
KINDS = ["all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"]
KINDS += ["reduce", "barrier", "message"]


def one_call(dice, group, members, counts):
    """All ranks throw the same dice. Member m contributes `base * (m + 1)`."""
    kind, size, async_op = dice.choice(KINDS), dice.choice([0, 1, 7, 1000, 70_000]), dice.random() < 0.5
    dtype, root = dice.choice([torch.float32, torch.int64, torch.float64]), dice.randrange(len(members))
    if dist.get_rank() not in members:
        return
    me, count = members.index(dist.get_rank()), len(members)
    base, total = (torch.arange(size) % 100).to(dtype), count * (count + 1) // 2
    mine, everyones = base * (me + 1), torch.cat([base * (member + 1) for member in range(count)])
    if kind == "message":
        work = dist.isend(mine, members[(me + 1) % count], group)
        dist.recv(got := torch.empty_like(base), members[me - 1], group)
        work.wait()
        assert torch.equal(got, base * ((me - 1) % count + 1))
        counts.update(["isend", "recv"])
        return
    arguments, expected = {
        "all_reduce": ([mine], base * total),
        "reduce": ([mine, members[root]], base * total if me == root else None),
        "broadcast": ([mine, members[root]], base * (root + 1)),
        "all_gather_into_tensor": ([torch.empty_like(everyones), mine], everyones),
        "reduce_scatter_tensor": ([torch.empty_like(base), mine.repeat(count)], base * total),
        "all_to_all_single": ([torch.empty_like(everyones), mine.repeat(count)], everyones),
        "barrier": ([], None),
    }[kind]
    work = getattr(dist, kind)(*arguments, group=group, async_op=async_op)
    if async_op:
        work.wait()
    assert expected is None or torch.equal(arguments[0], expected), kind
    counts[kind] += 1


def soak(backend, folder):
    dist.configure(log_dir=folder, window=300)
    dist.init_distributed(backend, verbose=False)
    dice, counts, everything = random.Random(0), Counter(), Counter()
    groups = [(dist.new_group(members), members) for members in ([0, 1, 2], [0, 1, 2], [0, 2], [1, 2])]
    for _ in range(ROUNDS):
        event = dice.random()
        if event < 0.8:
            one_call(dice, *dice.choice(groups), counts)
        elif event < 0.87:
            in_threads([(random.Random(dice.random()), *group) for group in groups], counts)
        elif event < 0.89:
            members = sorted(dice.sample(range(3), 2))
            old, old_members = groups.pop()
            if dist.get_rank() in old_members:
                dist.barrier(old)
                counts["barrier"] += 1
                dist.destroy_process_group(old)
            groups.append((dist.new_group(members), members))
        elif event < 0.92:
            dist.reset_log()
            everything += counts
            counts.clear()
        else:
            summary = dist.log_summary(event < 0.96, True, print_log=False)
            logged = {
                name: sum(row["count"] for row in rows.values()) for name, rows in summary["summary"].items()
            }
            assert logged == counts
            assert summary["problems"] == []
            assert "not compared" not in (summary["stragglers"] or {}).get("message", "")
    dist.barrier()
    dist.destroy_process_group()
    return (everything + counts).total() + 1


def in_threads(jobs, counts):
    """A thread for each group."""
    tallies, errors = [Counter() for _ in jobs], []

    def work(job, tally):
        try:
            for _ in range(3):
                one_call(*job, tally)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=pair) for pair in zip(jobs, tallies, strict=True)]
    for thread in threads:
        thread.start()
        if dist.get_backend() == "ccl":  # its groups share one queue, so all ranks must use them in one order
            thread.join()
    for thread in threads:
        thread.join()
    assert errors == []
    counts += sum(tallies, Counter())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["gloo", *BACKENDS])
@pytest.mark.slow
def test_values_and_counts_stay_right(backend, tmp_path):
    job = unstarted(backend, 3)
    try:
        made = job.run(soak, backend, tmp_path, timeout=100 + ROUNDS / 6)
    finally:
        job.close()
    run = read_run(tmp_path)
    assert [log.bins["count"].sum() for log in run.job.logs] == made
    assert (analyse(run.job).problems, run.faults, run.remarks) == ((), [], [])
