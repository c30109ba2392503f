"""Which run a report is of, when processes without a group have left logs too."""

import pytest

from rankwise.logging._model.records import Identity
from rankwise.logging._storage import discovery
from rankwise.logging._storage.format import new_run_name, state_of, with_checksum
from support.feed import Feed
from support.synthetic import ORIGIN, rank_log


def write(folder, runs):
    """A run is when its process began, its log opened and it was last heard, in seconds, and other fields."""
    names = {label: new_run_name(ORIGIN / 1e9 + times[1]) for label, times in runs.items()}
    for label, (began, opened, heard, fields) in runs.items():
        identity = Identity(0, 2, "a", "cpu", "gloo") if label.startswith("group") else Identity(0, 1, "a")
        log = rank_log(0, 1, Feed(1).recorder.latest(0), [], taken_at=heard * 10**9, stage="shutdown")
        state = state_of(log, run=names[label], script="train.py", opened_at=ORIGIN + opened * 10**9) | fields
        state["process"] = {"pid": 1, "began": ORIGIN / 1e9 + began, "space": ""}
        state |= {"identity": vars(identity), "helper_of": names.get(fields.get("helper_of"), "")}
        (folder / label).mkdir()
        (folder / label / "rank0.json").write_bytes(with_checksum(state))


JOINED, CHILD, EVALUATION = {"stage": "job"}, {"helper_of": "parent", "steps": 50}, {"script": "eval.py"}
CASES = {
    "ranks train before they join": (
        {"early": (0, 5, 9, JOINED), "group": (0, 10, 99, {}), "late": (0, 11, 12, JOINED)},
        "group",
    ),
    "a parent trains and then spawns": (
        {"parent": (0, 5, 100, {}), "group": (6, 10, 99, {"helper_of": "parent"})},
        "group",
    ),
    "a parent evaluates afterwards": ({"group": (6, 10, 99, {}), "parent": (0, 110, 200, {})}, "group"),
    "an evaluation runs beside a job": (
        {"group": (0, 10, 99, {}), "other": (20, 30, 40, EVALUATION)},
        "group",
    ),
    "or beside a single process": ({"long": (0, 10, 99, {}), "other": (20, 30, 40, EVALUATION)}, "long"),
    "independent processes": ({"first": (0, 10, 99, {}), "second": (0, 11, 90, {})}, "second"),
    "a sweep": (
        {"parent": (0, 5, 99, {"steps": 50}), "first": (6, 10, 40, CHILD), "second": (41, 50, 98, CHILD)},
        "second",
    ),
    "a child evaluates": ({"parent": (0, 5, 99, {"steps": 900}), "child": (6, 10, 40, CHILD)}, "parent"),
    "a single process follows a job": ({"group": (0, 10, 99, {}), "next": (100, 105, 106, {})}, "next"),
    "and outlasts one": ({"group": (0, 10, 99, {}), "next": (80, 90, 999, {})}, "next"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_job_is_chosen_and_the_other_runs_are_mentioned(tmp_path, case):
    runs, expected = CASES[case]
    write(tmp_path, runs)
    chosen, remarks = discovery.choose(tmp_path, discovery.survey(tmp_path))
    assert chosen.folder.name == expected
    others, text = runs.keys() - {expected}, " ".join(remarks)
    assert f"the newest of {len(others) + 1} runs" in text or all(label in text for label in others)
