"""Dumps of simulated jobs with tensor, pipeline and data parallel groups, in which a known rank stops."""

import random

import numpy as np
import pytest

from support.cuda import report
from support.dumps import Dump, write

SEEDS = 12


def layout(chance):
    """The groups, and each rank's calls as (operation, group, peer) in two steps of two micro-batches."""
    shape = chance.choice([1, 2]), chance.choice([2, 4]), chance.choice([2, 4])
    grid, groups = np.arange(np.prod(shape)).reshape(shape), {}
    groups["default_pg"] = list(range(grid.size))
    programs = {}
    for (data, stage, part), rank in np.ndenumerate(grid):
        own = {"tp": grid[data, stage], "pp": grid[data, :, part], "dp": grid[:, stage, part]}
        tp, pp, dp = (f"{name}{ranks[0]}" for name, ranks in own.items())
        groups |= dict(zip((tp, pp, dp), (ranks.tolist() for ranks in own.values()), strict=True))
        before, after = (groups[pp][at : at + 1] if at >= 0 else [] for at in (stage - 1, stage + 1))
        calls = []
        for source, target in [(before, after)] * 2 + [(after, before)] * 2:
            calls += [("recv", pp, peer) for peer in source] + [("all_reduce", tp, None)]
            calls += [("send", pp, peer) for peer in target]
        programs[int(rank)] = [*calls, ("all_reduce", dp, None), ("all_reduce", "default_pg", None)] * 3
    return groups, programs


def run_until_stuck(groups, programs, limits, buffered):
    """How many calls each device finishes, in order. A `buffered` send does not wait for its receive."""
    done = dict.fromkeys(programs, 0)

    def begun(rank, call):
        return programs[rank][: min(done[rank] + 1, limits[rank])].count(call)

    def can_finish(rank):
        op, group, peer = call = programs[rank][done[rank]]
        if peer is None:
            return all(begun(member, call) >= begun(rank, call) for member in groups[group])
        theirs = ("recv" if op == "send" else "send", group, rank)
        return (buffered and op == "send") or begun(peer, theirs) >= begun(rank, call)

    while ready := [rank for rank in done if done[rank] < limits[rank] and can_finish(rank)]:
        done[ready[0]] += 1
    return done


def problems(folder, seed, fault):
    chance = random.Random(seed)
    groups, programs = layout(chance)
    culprit = chance.choice(list(programs))
    limits = {rank: len(calls) for rank, calls in programs.items()}
    limits[culprit] = chance.randrange(limits[culprit] // 3, limits[culprit] * 2 // 3)
    done, ahead = run_until_stuck(groups, programs, limits, chance.random() < 0.5), chance.choice([1, 3, 10])
    batched, dumps = chance.random() < 0.5, []
    for rank, calls in programs.items():
        dumps.append(dump := Dump(rank, groups))
        issued = limits[rank] if (rank, fault) == (culprit, "host") else done[rank] + ahead
        for at, (op, group, peer) in enumerate(calls[:issued]):
            started = fault == "timed device" and at == done[rank] < limits[rank]
            state = "completed" if at < done[rank] else "started" if started else "scheduled"
            dump.batch(group, state, (op, peer)) if batched and peer is not None else dump.add(
                op, group, state, peer
            )
    return culprit, report(write(folder, dumps, only_unfinished=chance.random() < 0.5))["problems"]


@pytest.mark.parametrize(("fault", "kind"), [("host", "missing"), ("timed device", "device")])
def test_the_rank_that_stopped_is_the_only_one_named(tmp_path, fault, kind):
    for seed in range(SEEDS):
        culprit, found = problems(tmp_path / str(seed), seed, fault)
        assert [(own["kind"], own["ranks"]) for own in found] == [(kind, [culprit])], seed


def test_without_timing_a_stopped_device_is_among_those_named_and_no_other_is_blamed(tmp_path):
    for seed in range(SEEDS):
        culprit, found = problems(tmp_path / str(seed), seed, "device")
        assert any(culprit in own["ranks"] for own in found), seed
        assert all(own["kind"] == "deadlock" or own["ranks"] == [culprit] for own in found), seed
