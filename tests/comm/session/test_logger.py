"""Filters, names, sizes and the summary, on real ranks."""

import contextlib
import io
import json
import random

import pytest
import torch

import rankwise.comm as dist
from rankwise.comm import _torch
from rankwise.logging import SummaryKey


def summary(**options):
    return dist.log_summary(return_dict=True, print_log=False, **options)


def counts():
    return {name: sum(row["count"] for row in rows.values()) for name, rows in summary()["summary"].items()}


def printed(action):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        action()
    return output.getvalue()


def some_calls():
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    dist.all_reduce(tensor, log_name="loss")
    dist.broadcast(tensor, 0, prof=True)
    torch.distributed.barrier()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"enabled": False}, []),
        ({"enabled": True}, ["all_reduce", "loss", "broadcast", "barrier"]),
        ({"enabled": True, "prof_all": False}, ["broadcast"]),
        ({"enabled": True, "prof_all": False, "prof_ops": ["loss"]}, ["loss", "broadcast"]),
        ({"enabled": True, "prof_all": False, "prof_ops": "all_reduce"}, ["all_reduce", "loss", "broadcast"]),
    ],
)
def test_the_filter_decides_what_is_logged(ranks, settings, expected):
    def run():
        dist.configure({"train_batch_size": 8, "comms_logger": settings})
        some_calls()
        return counts(), dist.has_comm_data(), dist.get_comm_operation_count()

    assert ranks(2).run(run) == [(dict.fromkeys(expected, 1), bool(expected), len(expected))] * 2


def test_the_logger_object_changes_the_filter_and_answers_questions(ranks):
    def run():
        logger = dist.comms_logger
        dist.configure(enabled=True)
        logger.stop_profiling_comms()
        logger.start_profiling_op(["barrier", "loss"])
        logger.stop_profiling_op("loss")
        some_calls()
        assert set(logger.get_operation_names()) == {"barrier", "broadcast"}
        logger.start_profiling_comms()
        some_calls()
        count, latencies, algbws, busbws = logger.get_raw_data()["broadcast"][4]
        assert (count, logger.get_total_operations()) == (2, 6)
        assert algbws == busbws == pytest.approx([32 / (latency * 1e6) for latency in latencies])
        assert logger.get_operation_summary("broadcast")[4]["total_latency_ms"] == pytest.approx(
            sum(latencies)
        )
        assert logger.get_operation_summary("gather") is None
        logger.reset_data()
        return logger.has_data()

    assert ranks(2).run(run) == [False, False]


def test_labels_name_other_codes_calls_and_debug_names_the_caller(ranks):
    def train_step():
        torch.distributed.all_reduce(torch.ones(1))

    def run():
        dist.configure(enabled=True)
        with dist.label("outer"):
            train_step()
            dist.all_gather_object([None, None], 1)
            dist.barrier(log_name="own")
        dist.barrier(debug=True)
        dist.configure(debug=True)
        train_step()
        return counts()

    expected = {
        "outer": 3,
        "own": 1,
        "barrier | [Caller Func: run]": 1,
        "all_reduce | [Caller Func: train_step]": 1,
    }
    assert ranks(2).run(run) == [expected] * 2


def test_verbose_prints_a_line_for_each_call_on_rank_0(ranks):
    first, second = ranks(2).run(lambda: (dist.configure(enabled=True, verbose=True), printed(some_calls))[1])
    assert [line.split(" | ")[0] for line in first.splitlines()] == [
        f"comm op: {name}" for name in ("all_reduce", "loss", "broadcast", "barrier")
    ]
    assert "msg size: 4.0 B" in first
    assert second == ""


def test_rank_0_may_print_the_summary_alone(ranks):
    def run():
        dist.configure(enabled=True)
        dist.all_reduce(torch.ones(256), log_name="[bold]\x1b[2J")
        return printed(dist.log_summary) if dist.get_rank() == 0 else None

    text, _ = ranks(2).run(run)
    assert "[bold]\\x1b[2J" in text
    assert "1.0 KB" in text


def test_a_summary_leaves_no_trace_and_is_plain_data(ranks):
    def keys(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
        return {
            *(value if isinstance(value, dict) else ()),
            *(key for child in children for key in keys(child)),
        }

    def run():
        dist.configure(enabled=True)
        for _ in range(5):
            some_calls()
            dist.step()
        return (
            [summary(show_straggler=True) for _ in range(2)],
            summary(),
            printed(lambda: dist.log_summary(True)),
        )

    for rank, ((first, second), plain, text) in enumerate(ranks(2).run(run)):
        assert first["summary"] == second["summary"] == plain["summary"]
        assert (plain["straggler_analysis"], plain["stragglers"], plain["problems"]) == (None, None, [])
        assert (
            first[SummaryKey.METADATA].items() >= {"rank": rank, "world_size": 2, "backend": "gloo"}.items()
        )
        assert first["steps"]["count"] == 5
        assert keys(first) - {*first["summary"], 0, 4} <= {key.value for key in SummaryKey}
        json.dumps(first, allow_nan=False)
        assert bool(text) == (rank == 0)


def test_bandwidth_follows_nccl_tests_with_the_groups_size(ranks):
    def run():
        dist.configure(enabled=True)
        pair = dist.new_group([1, 3])
        if dist.get_rank() in (1, 3):
            dist.reduce_scatter_tensor(torch.ones(500), torch.ones(1000), group=pair)
        rank, part, parts = dist.get_rank(), torch.ones(100), [torch.ones(100) for _ in range(4)]
        dist.all_reduce(part)
        dist.all_gather(parts, part)
        dist.all_to_all_single(torch.ones(100), part)
        dist.broadcast(part, 0)
        dist.gather(part, parts if rank == 0 else None)
        dist.scatter(part, parts if rank == 0 else None)
        return summary()["summary"]

    rows = ranks(4).run(run)[1]
    expected = {  # the row's bytes, the whole array's, and the bus factor
        "reduce_scatter_tensor": (4000, 4000, 1 / 2),
        "all_reduce": (400, 400, 3 / 2),
        "all_gather": (400, 1600, 3 / 4),
        "all_to_all_single": (400, 400, 3 / 4),
        "broadcast": (400, 400, 1),
        "gather": (400, 1600, 3 / 4),
        "scatter": (400, 1600, 3 / 4),
    }
    for name, (nbytes, whole, factor) in expected.items():
        row = rows[name][nbytes]
        assert row["tput_avg_gbps"] == pytest.approx(whole * 8 / (row["total_latency_ms"] / 1e3) / 1e9), name
        assert row["busbw_avg_gbps"] == pytest.approx(row["tput_avg_gbps"] * factor), name


def test_the_exchange_is_four_collectives_however_long_the_log(ranks):
    def run(sizes):
        dist.configure(enabled=True)
        for size in range(sizes):
            dist.all_reduce(torch.ones(size + 1))
        dist.configure(enabled=False)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            summary(show_straggler=True)
        return sum(event.name.startswith("c10d::") for event in profiler.events())

    assert ranks(2).run(run, 1) == ranks(2).run(run, 100) == [4, 4]


def test_large_logs_travel_in_pieces_that_fit_the_bound_on_the_device(ranks):
    def run():
        from rankwise.comm._session import exchange

        def message(rank, length):
            return random.Random(rank).randbytes(length)

        def combine(payloads):
            assert payloads == [message(rank, 5000 * rank + 1) for rank in range(3)]
            return message(7, 40_001), [message(rank, 3001 - rank) for rank in range(3)]

        rank, sizes = dist.get_rank(), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exchange, "MAX_DEVICE_BYTES", 4096)
            for name in ("gather", "scatter"):
                real = getattr(torch.distributed, name)
                patch.setattr(
                    torch.distributed,
                    name,
                    lambda own, parts, real=real, **root: (
                        sizes.append(sum(t.nbytes for t in [own, *(parts or ())])),
                        real(own, parts, **root),
                    ),
                )
            shared, own = exchange.exchange(message(rank, 5000 * rank + 1), combine)
        return (
            shared == message(7, 40_001),
            own[: 3001 - rank] == message(rank, 3001 - rank),
            max(sizes) <= 4096,
        )

    assert ranks(3).run(run) == [(True, True, True)] * 3


def test_show_straggler_on_one_rank_gives_up_and_training_goes_on(ranks):
    def run():
        dist.configure(enabled=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rankwise.comm._session.exchange.TIMEOUT_SECONDS", 0.2)
            alone = summary(show_straggler=True) if dist.get_rank() == 0 else None
        dist.all_reduce(total := torch.ones(1))
        return alone, total.item(), summary(show_straggler=True)

    (alone, total, together), _ = ranks(2).run(run)
    assert [(problem["kind"], problem["ranks"]) for problem in alone["problems"]] == [("missing", [1])]
    assert total == 2
    assert (together["problems"], together["straggler_analysis"]["all_reduce"][4]["count"]) == ([], 1)


def test_a_rank_that_comes_too_late_for_the_summary_knows_it_at_once(ranks):
    def run():
        dist.configure(enabled=True)
        dist.barrier()
        store = _torch.store("tests")
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 0:
                patch.setattr("rankwise.comm._session.exchange.TIMEOUT_SECONDS", 0.1)
            else:
                store.wait(["gave up"])
            late = summary(show_straggler=True)["problems"][0]["ranks"]
            store.set("gave up", "")
        return late, summary(show_straggler=True)["problems"]

    assert ranks(2).run(run) == [([1], [])] * 2


def test_a_rank_that_has_stopped_logging_is_no_mismatch(fresh_ranks):
    def run():
        dist.init_distributed()
        for size in range(1, 9):
            dist.configure(enabled=dist.get_rank() > 0 or size < 4)
            dist.all_reduce(torch.ones(size))
        return summary(show_straggler=True)["problems"]

    assert fresh_ranks(2).run(run) == [[], []]


def test_ranks_are_compared_call_by_call_whatever_each_filters_or_whenever_each_began(fresh_ranks):
    def run():
        dist.init_distributed()
        rank = dist.get_rank()
        for size in range(1, 9):
            if size == 1 + 2 * rank:
                dist.configure(enabled=True, prof_all=rank == 0)
            dist.all_reduce(torch.ones(size), prof=size % 2 == 0)
        return summary(show_straggler=True)

    for result in fresh_ranks(2).run(run):
        assert result["problems"] == []
        assert list(result["straggler_analysis"]["all_reduce"]) == [16, 24, 32]
