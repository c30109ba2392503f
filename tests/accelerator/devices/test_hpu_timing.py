"""Logged jobs on the fake Gaudi, whose card runs behind its host. Its times do not depend on the machine."""

import atexit
import contextlib
import io
import json
import logging
import os
import time
from unittest import mock

import pytest
import torch

import rankwise.comm as dist
from rankwise._capture.calls.device import sampled_timer
from rankwise.accelerator import get_accelerator
from rankwise.cli import main
from rankwise.cli._checkup.logger_checks import LOGGER_CHECKS
from support import gaudi, vendors
from support.backend_jobs import thorough
from support.ranks import Ranks

pytestmark = vendors.needs_sim
TRANSFER_MS = 2


def start(lazy, **logging_options):
    torch.fake_card = gaudi.install(lazy=lazy).queues
    dist.init_distributed(verbose=False)
    dist.configure(enabled=True, **logging_options)


@pytest.fixture(scope="module")
def jobs():
    yield (started := {})
    for job in started.values():
        job.close()


@pytest.fixture(params=["eager", "lazy"])
def on_gaudi(request, jobs):
    """Runs `function(card, group)` on two ranks. The group is new, so its first calls are all timed."""

    def run(function):
        card, group = torch.fake_card, dist.new_group([0, 1])
        dist.configure(enabled=True)
        dist.barrier()
        get_accelerator().synchronize()
        dist.reset_log()
        with mock.patch.object(logging.getLogger("rankwise"), "warning") as warning:
            result = function(card, group)
        assert not warning.mock_calls
        return result

    mode = request.param
    if mode not in jobs or not jobs[mode].alive:
        jobs[mode] = Ranks(2, {"DS_ACCELERATOR": "", "HABANA_VISIBLE_MODULES": "4,1"})
        jobs[mode].run(start, mode == "lazy")
    return lambda function: jobs[mode].run(run, function)


def ones(*shape):
    return torch.ones(shape, device="hpu")


def computed(card, seconds):
    card.matmul_seconds = seconds
    return ones(2, 2) @ ones(2, 2)


def summary(**options):
    get_accelerator().synchronize()
    return dist.log_summary(return_dict=True, print_log=False, **options)


def latencies():
    """By name: the mean latency in milliseconds, or None if no call has one."""
    rows = {name: next(iter(sizes.values())) for name, sizes in summary()["summary"].items()}
    return {
        name: row["avg_latency_ms"] if row["untimed"] < row["count"] else None for name, row in rows.items()
    }


def align(card, group):
    """Both cards go on from one moment, which is far enough ahead for no event to have fired yet."""
    dist.all_reduce(computed(card, 0.05), group=group, log_name="align")


def test_a_call_is_timed_without_the_computing_queued_before_it(on_gaudi):
    def job(card, group):
        align(card, group)
        dist.all_reduce(computed(card, 0.1), group=group, log_name="blocking")
        dist.all_reduce(computed(card, 0.1), group=group, async_op=True, log_name="asynchronous").wait()
        independent = ones(1)
        busy = computed(card, 0.1)
        dist.all_reduce(independent, group=group, log_name="ends before the computing")
        return latencies(), busy.sum().item()

    for found, _ in on_gaudi(job):
        assert [found["blocking"], found["asynchronous"]] == pytest.approx([TRANSFER_MS] * 2, abs=0.1)
        assert found["ends before the computing"] is None


def train(card, group, steps, seconds, **options):
    model = torch.nn.Linear(4, 4).to("hpu")
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=group, **options)
    card.matmul_seconds = seconds
    for step in range(steps):
        if step == 2:  # DDP has waited for the card for the last time
            card.pause()
        model(ones(2, 4)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.sub_(weight.grad, alpha=1e-3)
        get_accelerator().mark_step()
        dist.step()


@pytest.mark.parametrize(("slow", "views"), [([1], False), ([0], True), ([], False)])
def test_a_rank_whose_card_is_slow_is_named(on_gaudi, slow, views):
    def job(card, group):
        train(card, group, 20, 0.012 if dist.get_rank() in slow else 0.004, gradient_as_bucket_view=views)
        return summary(show_straggler=True), os.environ["HLS_MODULE_ID"]

    (found, first), (_, second) = on_gaudi(job)
    assert (first, second) == ("4", "1")
    assert (found["metadata"]["accelerator"], found["metadata"]["backend"]) == ("hpu", "hccl")
    assert (found["stragglers"]["ranks"], found["problems"]) == (slow, [])


def ready_at(tensor):
    get_accelerator().mark_step()
    return tensor.untyped_storage().ready_at


def is_overlapped(card, stream, group=None):
    """Whether work on that stream ends before an asynchronous call does that it does not depend on."""
    get_accelerator().synchronize()
    summary()
    with mock.patch.object(card, "transfer_seconds", 0.1):
        tensor = ones(2)
        card.pause()
        handle = dist.all_reduce(tensor, group=group, async_op=True)
        with get_accelerator().stream(stream):
            results = computed(card, 0.001), ones(2).copy_(ones(2))
    overlapped = max(map(ready_at, results)) < ready_at(tensor)
    handle.wait()
    return overlapped


def test_a_program_with_streams_of_its_own_is_not_held_up_and_its_slow_card_is_named(fresh_ranks):
    """Its streams share hardware queues with any that the logger makes. It uses them as FSDP does."""

    def job():
        start(lazy=False)
        card, accelerator = torch.fake_card, get_accelerator()
        main, sides = accelerator.current_stream(), [accelerator.Stream() for _ in range(2)]
        dist.all_reduce(ones(2))
        with accelerator.stream(sides[0]):
            ones(2)
        overlapped = [is_overlapped(card, side) for side in sides]
        accelerator.synchronize()
        dist.reset_log()
        card.pause()
        for _ in range(20):
            result = computed(card, 0.015 if dist.get_rank() else 0.005)
            sides[0].wait_stream(main)
            with accelerator.stream(sides[0]):
                dist.all_reduce(result)
            main.wait_stream(sides[0])
            dist.step()
        return overlapped, summary(show_straggler=True)["stragglers"]["ranks"]

    assert fresh_ranks(2, DS_ACCELERATOR="hpu").run(job) == [([True, True], [1])] * 2


@pytest.mark.parametrize("others", [pytest.param(6, marks=thorough), 7, 8])
def test_no_stream_of_the_loggers_waits_on_the_default_streams_queues(alone, others):
    """The ninth stream after the default one is the first to share its queues. Each group has a stream."""

    def job():
        start(lazy=False)
        card, accelerator = torch.fake_card, get_accelerator()
        _ = [accelerator.Stream() for _ in range(others + 1 - len(card.streams))]
        return [is_overlapped(card, accelerator.default_stream()) for _ in range(2)]

    assert alone(job, DS_ACCELERATOR="hpu") == [True, True]


def test_python_is_not_stopped_while_the_program_waits_for_an_event(on_gaudi):
    def job(card, group):
        card.frozen_seconds = 0.0
        dist.all_reduce(computed(card, 0.3), group=group)
        event = get_accelerator().current_stream().record_event()
        event.synchronize()
        return event.query(), card.frozen_seconds

    assert on_gaudi(job) == [(True, 0)] * 2


def test_an_operations_late_error_reaches_the_program_if_the_logger_meets_it_first(on_gaudi):
    def job(card, group):
        card.pipeline_error = RuntimeError("the graph does not compile")
        with pytest.raises(RuntimeError, match="does not compile"):
            dist.all_reduce(ones(1), group=group)

    on_gaudi(job)


def test_a_message_that_is_posted_ahead_gives_no_false_time(on_gaudi):
    def job(card, group):
        rank, tensor = dist.get_rank(), ones(2)
        handle = (dist.irecv if rank else dist.isend)(tensor, 1 - rank, group, log_name="ahead")
        dist.all_reduce(ones(2), group=group, log_name="next")
        handle.wait()
        dist.all_reduce(ones(2), group=group, log_name="later")
        return latencies()

    assert on_gaudi(job) == [{"ahead": None, "next": None, "later": pytest.approx(TRANSFER_MS, abs=0.1)}] * 2


def test_most_calls_add_no_stall_and_all_are_counted(on_gaudi):
    def job(card, group):
        tensor, stalled = ones(1), []
        align(card, group)
        summary()
        card.matmul_seconds, waits, streams = 0, torch.sim.timeline.synchronizations, len(card.streams)
        with mock.patch.object(card, "transfer_seconds", 0.0005):
            for _ in range(300):
                before = card.stalls
                dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True).wait()
                stalled.append(card.stalls - before)
        waits = torch.sim.timeline.synchronizations - waits
        return stalled, waits, len(card.streams) - streams, summary()["summary"]["all_reduce"][4]

    (stalled, waits, streams, row), (theirs, *_) = on_gaudi(job)
    assert list(map(bool, stalled)) == list(map(bool, theirs))
    assert sum(map(bool, stalled)) == 31 + 16 + 16
    assert max(stalled) <= 8
    assert waits == 0
    assert streams == 0
    # Nothing says when the call before a burst ended, so the burst's first has no time either.
    assert (row["count"], row["count"] - row["untimed"]) == (300, 31 + 15 + 15)
    assert row["avg_latency_ms"] == pytest.approx(0.5, abs=0.05)


def test_one_setting_has_every_call_timed():
    def job():
        start(lazy=False)
        for _ in range(100):
            dist.all_reduce(ones(1))
        row = summary()["summary"]["all_reduce"][4]
        return row["count"], row["untimed"]

    ranks = Ranks(2, {"DS_ACCELERATOR": "", "HABANA_VISIBLE_MODULES": "4,1", "RANKWISE_TIME_ALL_CALLS": "1"})
    try:
        assert ranks.run(job) == [(100, 0)] * 2
    finally:
        ranks.close()


def test_rooted_calls_and_messages_get_true_times_or_none(on_gaudi):
    def job(card, group):
        rank = dist.get_rank()
        align(card, group)
        for root in (0, 1):
            parts = [ones(2), ones(2)] if rank == root else None
            dist.scatter(ones(2), parts, root, group, log_name=f"scatter {root}")
            dist.gather(ones(2), parts, root, group, log_name=f"gather {root}")
        for name, shape in (("message", (2,)), ("image", (1, 1, 1, 2))):
            (dist.recv if rank else dist.send)(ones(*shape), 1 - rank, group, log_name=name)
        group._start_coalescing(torch.device("hpu"))
        work = (dist.irecv if rank else dist.isend)(ones(2), 1 - rank, group, log_name="batch")
        group._end_coalescing(torch.device("hpu"))
        work.wait()
        return latencies()

    for rank, found in enumerate(on_gaudi(job)):
        for name in ("scatter 0", "scatter 1", "gather 0", "gather 1", "message", *["image"] * rank):
            assert found.pop(name) == pytest.approx(TRANSFER_MS, abs=0.1), name
        assert {name for name, latency in found.items() if latency is not None} == {"align"}


def report(folder, *options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["report", str(folder), "--json", *options])
    return json.loads(output.getvalue())


def test_a_script_that_just_ends_keeps_its_last_times_and_prints_no_warning(fresh_ranks, tmp_path):
    def job():
        start(lazy=False, log_dir=tmp_path)
        for _ in range(3):
            dist.all_reduce(computed(torch.fake_card, 0.1))
        with mock.patch.object(logging.getLogger("rankwise"), "warning") as warning:
            atexit._run_exitfuncs()
        return torch.fake_card.released, list(map(str, warning.mock_calls))

    assert fresh_ranks(2, DS_ACCELERATOR="hpu").run(job) == [(True, [])] * 2
    row = report(tmp_path)["summary"]["all_reduce"]["16"]
    assert (row["count"], row["untimed"]) == (2 * 3, 0)


@pytest.mark.parametrize("calls", [pytest.param(5, marks=thorough), 40], ids=["timed", "not timed"])
def test_a_hang_is_explained(fresh_ranks, tmp_path, calls):
    def job():
        start(lazy=True, log_dir=tmp_path)
        for _ in range(calls):
            dist.all_reduce(ones(1))
        torch.fake_card.peers_absent = True
        for _ in range(3 * (dist.get_rank() == 0)):
            dist.all_reduce(ones(2))

    fresh_ranks(2, DS_ACCELERATOR="hpu").run(job)
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        time.sleep(0.3)
        with contextlib.suppress(ValueError):  # nothing has been written yet
            if problems := report(tmp_path, "--stuck-after", "2")["problems"]:
                break
    assert [(problem["kind"], problem["ranks"]) for problem in problems] == [("missing", [1])]
    assert f"#{calls}" in problems[0]["message"]


def doctor(card):
    """The doctor's checks of the logger that fail."""
    card.matmul_seconds, failed = 0.002, []
    for name, check in LOGGER_CHECKS.items():
        try:
            check()
        except AssertionError:
            failed.append(name)
    return failed


@thorough
def test_the_doctors_checks_pass(on_gaudi):
    assert on_gaudi(lambda card, group: doctor(card)) == [[], []]


@thorough
def test_the_doctors_checks_find_the_faults_that_they_are_for(fresh_ranks):
    def job():
        start(lazy=False)
        card = torch.fake_card
        card.default._times = lambda: [card.host_time] * 4  # its events then fire too early
        sampled_timer.is_sampled, torch.fake_card.stall_seconds = lambda number: True, 0.002
        os.register_at_fork(after_in_child=lambda: os._exit(1))
        return doctor(torch.fake_card)

    assert fresh_ranks(2, DS_ACCELERATOR="hpu").run(job) == [list(LOGGER_CHECKS)] * 2
