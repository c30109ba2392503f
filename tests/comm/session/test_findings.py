"""The causes of real jobs' slowness, with only a log folder set. Planted delays dwarf scheduling noise."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch.distributed as dist

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import plain
from rankwise.logging._storage.reader import read_run
from support import slow_jobs
from support.ranks import Ranks
from support.slow_jobs import everywhere, on, train

pytestmark = pytest.mark.live_verdict

SAVES = {"steps": 45, "base": 0.05, "saving": lambda rank, step: 2.0 * (rank == 0 and step % 15 == 7)}
JOBS = {
    "slow at first": partial(train, 100, 0.03, forward=lambda rank, step: 0.15 * (rank == 1 and step < 25)),
    "checkpoints": partial(train, **SAVES),
    "checkpoints, no loader": partial(train, **SAVES, has_loader=False),
    "loader": partial(train, loading=on(1, 0.1)),
    "workers": partial(train, loading=on(1, 0.2), workers=1),
    "forward": partial(train, forward=on(1, 0.1)),
    "every loader": partial(train, loading=everywhere(0.1)),
    "halfway": partial(train, 50, 0.03, loading=lambda _, step: 0.17 * (step >= 25)),
    "lengths": slow_jobs.uneven_lengths,
    "join": slow_jobs.run_out_of_batches,
    "micro-batches": partial(slow_jobs.accumulate, (3, 6)),
    "optimizers": partial(slow_jobs.accumulate, optimizers=2),
    "inference": partial(slow_jobs.infer, loading=on(1, 0.08)),
    "stage": partial(slow_jobs.pipeline, 0.06),
    "stage and lengths": partial(slow_jobs.pipeline, 0.06, lambda *at: 2 * slow_jobs.uneven(*at), 20),
    "unsampled loader": partial(train, loading=on(1, 0.1)),
    "unsampled forward": partial(train, forward=on(1, 0.1)),
    "short": partial(train, 4),
}


def summary_of_job(folder, name, program):
    def run():
        import rankwise.comm

        rankwise.comm.configure(log_dir=folder, window=50 if name == "slow at first" else None)
        dist.init_process_group("gloo")
        program()
        dist.destroy_process_group()

    ranks = Ranks(4 if "stage" in name else 2, {"RANKWISE_SAMPLING": int("unsampled" not in name)})
    try:
        ranks.run(run, timeout=150)
    finally:
        ranks.close()
    logs = read_run(folder)
    return plain(summary_of(logs, analyse(logs.job)))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with ThreadPoolExecutor(6) as pool:
        return {
            name: pool.submit(summary_of_job, tmp_path_factory.mktemp("logs"), name, job)
            for name, job in JOBS.items()
        }


@pytest.fixture
def summaries(finished, is_rerun, tmp_path):
    """A test that is run again gets new runs of its jobs, one at a time."""
    if is_rerun:
        return cache(lambda name: summary_of_job(tmp_path / name, name, JOBS[name]))
    return lambda name: finished[name].result()


def planted(summary):
    """The first finding. On a crowded machine ranks also wait for cores, which may cost more."""
    return next(own for own in summary["findings"] if own["cause"] != "cpu")


@pytest.mark.parametrize(
    ("job", "cause", "ranks", "function", "share"),
    [
        ("loader", "input", [1], "__getitem__", 0.5),
        ("workers", "input", [1], "__getitem__", 0.5),
        ("forward", "compute", [1], "<lambda>", 0.5),
        ("every loader", "input", [0, 1], "__getitem__", 0.5),
        ("checkpoints", "code", [0], "save_checkpoint", 6 / 8.15),
        ("checkpoints, no loader", "code", [0], "save_checkpoint", 6 / 8.15),
        ("halfway", "input", [0, 1], "__getitem__", 0.85),
        ("slow at first", "compute", [1], "<lambda>", 23 * 0.15 / (98 * 0.03 + 23 * 0.15)),
        ("lengths", "imbalance", [0, 1], None, 0.22),
        ("join", "imbalance", [0], None, 0.5),
        ("micro-batches", "imbalance", [1], None, 0.25),
        ("inference", "input", [1], "__getitem__", 8 / 13),
        ("stage", "stage", [2, 3], None, 0.3),
        ("unsampled loader", "input", [1], None, 0.5),
        ("unsampled forward", "unknown", [1], None, 0.5),
    ],
)
def test_the_first_finding_is_what_was_planted(summaries, job, cause, ranks, function, share):
    summary = summaries(job)
    finding = planted(summary)
    assert (finding["cause"], finding["ranks"]) == (cause, ranks), summary["findings"]
    assert (finding["where"] and finding["where"].rpartition(" in ")[2]) == function
    assert share / 2 < finding["lost_share"] < share * 1.35, finding  # a busy machine lengthens the steps
    assert (finding["since_step"] is None) == (job not in ("halfway", "join")), finding


def test_a_finding_says_how_often_and_over_which_steps(summaries):
    assert "(3 times)" in planted(summaries("checkpoints"))["message"]
    assert planted(summaries("halfway"))["since_step"] == pytest.approx(25, abs=2)
    assert "of the whole run, all in steps 2 to 2" in planted(summaries("slow at first"))["message"]


def test_a_heavy_stage_and_uneven_batches_are_both_found_and_nobody_is_a_straggler(summaries):
    assert {"stage", "imbalance"} <= {own["cause"] for own in summaries("stage and lengths")["findings"]}
    for job in ("stage", "stage and lengths", "join", "micro-batches"):
        assert summaries(job)["stragglers"]["ranks"] == [], job


def test_a_mesh_gives_figures_for_each_of_its_dimensions(summaries):
    counts = {row["label"]: (row["size"], row["count"]) for row in summaries("stage")["groups"]}
    assert counts == {"pp": (2, 4 * 14 * 3), "dp": (2, 4 * 14)}


@pytest.mark.parametrize(
    ("job", "count", "least"),
    [
        ("every loader", 30, {"input": 100, "forward": 100}),
        ("optimizers", 15, {"forward": 150}),
        ("inference", 40, {"input": 40, "forward": 50}),
    ],
)
def test_steps_are_found_and_split_without_step(summaries, job, count, least):
    steps = summaries(job)["steps"]
    assert steps["count"] == count
    assert sum(steps["phases_ms"].values()) == pytest.approx(steps["avg_step_ms"])
    assert steps["phases_ms"]["communication"] == pytest.approx(steps["exposed_comm_ms"])
    assert all(steps["phases_ms"][phase] > 0.8 * ms for phase, ms in least.items()), steps


def test_a_short_job_says_that_it_is_too_short(summaries):
    assert "too few steps to tell" in summaries("short")["stragglers"]["message"]


@pytest.mark.parametrize(
    ("program", "cause"), [(slow_jobs.collect_garbage, "gc"), (slow_jobs.share_a_core, "cpu")]
)
def test_a_rank_that_is_kept_from_its_work_is_told_from_a_slow_one(tmp_path, program, cause):
    summary = summary_of_job(tmp_path, cause, program)
    assert any(own["cause"] == cause and 1 in own["ranks"] for own in summary["findings"]), summary[
        "findings"
    ]
    assert "compute" not in [own["cause"] for own in summary["findings"]]
