"""Real programs against their mended twins, from logs that `benchmarks/known_faults.py --record` keeps."""

import functools
import tarfile
from pathlib import Path

import pytest

from support.cuda import report
from support.synthetic import Plan, simulate, write_run

PROGRAMS = Path(__file__).parents[2] / "support" / "known_faults"
BOTH = [0, 1]
# Each finding's reason or else its cause, its ranks, a part of its line's source, and words of its message.
FAULTS = {
    "accumulation_sync": [("accumulation_sync", BOTH, "backward()", "8 times")],
    "anomaly_mode": [("debug_mode", BOTH, None, "up to")],
    "checkpoint": [("checkpoint", [0], "# fault", "every 20 steps")],
    "collect_each_step": [("explicit_collect", BOTH, "gc.collect()", "")],
    "evaluation_on_one_rank": [("evaluation", [0], "network(", "every 20 steps")],
    "growing_graph": [("growing_graph", BOTH, "retain_graph", "")],
    "no_workers": [("no_workers", BOTH, "# fault", "")],
    "recompiles": [("recompile", BOTH, "torch.compile", "`out` changes in dimension 1")],
    "small_calls": [("small_calls", BOTH, "all_reduce", "60 calls")],
    "three_faults": [
        ("code", [0], "sleep(0.7)", "every 25 steps"),
        ("explicit_collect", BOTH, "gc.collect()", "every 5 steps"),
        ("input", [1], "sleep(0.03", ""),
    ],
    "too_many_threads": [("oversubscription", BOTH, None, "4 threads on 2 cores")],
    "two_faults": [("compute", [1], "backward()", "since step 30"), ("no_workers", BOTH, "# fault", "")],
    "two_late_ranks": [("code", [0], "sleep", "log_metrics"), ("code", [1], "sleep", "draw_samples")],
    "uneven_lengths": [("imbalance", BOTH, None, "from [16, ")],
    "unfused_optimizer": [("unfused_optimizer", BOTH, None, "AdamW")],
    "worker_restart": [("worker_restart", BOTH, "# fault", "every 25 steps")],
}
# The first is an upper bound. In the others, the same computing took a fifth more or less in the twin's run.
ERRORS = {"unfused_optimizer": (0, 0.25), "collect_each_step": (0, 0.15), "worker_restart": (-0.2, 0)}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A run's summary, and the seconds that its stopwatch showed."""
    folder = tmp_path_factory.mktemp("recorded")
    with tarfile.open(PROGRAMS / "recorded.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())

    @functools.cache
    def read(name, twin="faulty"):
        return report(folder / name / twin / "logs"), float((folder / name / twin / "loop.txt").read_text())

    return read


def source_at(where):
    name, line = where.partition(" in ")[0].split(":")
    return (PROGRAMS / name).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_once_with_its_line_and_nothing_else_is(recorded, name):
    findings = sorted(
        recorded(name)[0]["findings"], key=lambda own: (own["reason"] or own["cause"], own["ranks"])
    )
    assert [(own["reason"] or own["cause"], own["ranks"]) for own in findings] == [
        own[:2] for own in FAULTS[name]
    ]
    for finding, (*_, source, words) in zip(findings, FAULTS[name], strict=True):
        assert source in source_at(finding["where"]) if source else finding["where"] is None
        assert words in finding["message"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_saving_is_the_stopwatchs_and_the_twin_has_lost_the_reason(recorded, name):
    """One pair of runs on shared cores gives the truth to about 10 points."""
    (faulty, before), (mended, after) = recorded(name), recorded(name, "mended")
    low, high = ERRORS.get(name, (-0.1, 0.1))
    assert low <= faulty["recoverable_share"] - (1 - after / before) <= high
    assert [own["message"] for own in mended["findings"] if own["reason"]] == []


@pytest.mark.parametrize(("name", "steps"), [("healthy", 100), ("rollouts", 50), ("two_optimizers", 40)])
def test_a_healthy_program_has_no_finding_and_its_own_steps(recorded, name, steps):
    summary, seconds = recorded(name)
    assert (summary["findings"], summary["recoverable_share"], summary["steps"]["count"]) == ([], 0, steps)
    assert summary["steps"]["avg_step_ms"] == pytest.approx(1000 * seconds / (steps - 2), rel=0.03)


@pytest.mark.parametrize(
    ("name", "twin", "account", "share"),
    [
        ("rollouts", "faulty", "evaluation", 0.45),
        ("evaluation_on_one_rank", "mended", "evaluation", 0.47),
        ("checkpoint", "faulty", "checkpoint", 0.3),  # on one rank of two
        ("recompiles", "faulty", "compile", 0.55),
    ],
)
def test_the_time_adds_up_and_is_in_the_right_account(recorded, name, twin, account, share):
    summary, seconds = recorded(name, twin)
    times = dict(summary["time_s"])
    assert times.pop("total") == pytest.approx(sum(times.values()))
    assert times[account] / seconds == pytest.approx(share, abs=0.15)
    assert sum(times.values()) - times["start_up"] >= seconds


def test_a_rank_that_is_far_later_is_the_straggler_though_the_other_has_a_finding_too(tmp_path):
    delays = {0: lambda step: 90 * (step % 5 == 0), 1: lambda _: 40}
    summary = report(write_run(tmp_path, simulate(Plan(data=2, delays=delays))))
    assert sorted(own["ranks"] for own in summary["findings"]) == [[0], [1]]
    assert summary["stragglers"]["ranks"] == [1]
