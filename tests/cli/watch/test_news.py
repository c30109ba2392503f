"""What counts as news, over a series of summaries."""

from pathlib import Path
from types import SimpleNamespace

from rankwise.cli._watch.monitor import State
from rankwise.cli._watch.news import Announcer
from rankwise.logging._model.summary import Finding, Problem, RunMetadata, Summary


def finding(*ranks):
    return Finding("input", ranks, 0.2, None, None, f"slow {ranks}.", "Mend it.")


def problem(kind, *ranks):
    return Problem(kind, ranks, "all_reduce", f"{kind} {ranks}.")


def told(*moments):
    """The problems and findings announced at each moment, every one of which has an analysis of its own."""
    announcer, texts = Announcer(), []
    for number, moment in enumerate(moments, 1):
        run, ended = moment.pop("run", "a"), moment.pop("ended", False)
        summary = Summary(metadata=RunMetadata(None, 4, None, "cpu", "gloo", "", run, ()), **moment)
        news = announcer.news(
            State(SimpleNamespace(folder=Path(run), starting=False), summary, None, number, ended)
        )
        texts.append(" ".join(own.message for own in (*news.problems, *news.findings)) if news else "")
    return texts


def test_a_finding_is_announced_once_when_two_analyses_in_a_row_have_it():
    series = [[1], [], [1], [1], [], [1], [1], [2], [2]]
    texts = told(*({"findings": tuple(map(finding, ranks))} for ranks in series))
    assert texts == ["", "", "", "slow (1,).", "", "", "", "", "slow (2,)."]


def test_a_finding_on_all_ranks_does_not_hide_a_later_one_on_a_single_rank():
    shared, single = finding(0, 1, 2, 3), finding(2)
    assert told(*({"findings": own} for own in [(shared,)] * 2 + [(single, shared)] * 2))[-1] == "slow (2,)."


def test_the_last_analysis_needs_no_second():
    assert told({}, {"findings": (finding(1),), "status": "finished", "ended": True}) == ["", "slow (1,)."]


def test_a_hang_is_news_again_only_after_a_recovery_or_a_restart():
    def hung(kind, **more):
        return {"status": "hung", "problems": (problem(kind, 1),), **more}

    texts = told(
        hung("missing"), hung("device"), {}, hung("missing"), hung("missing"), hung("missing", run="b")
    )
    assert texts == ["missing (1,).", "", "", "missing (1,).", "", "missing (1,)."]


def test_a_mismatch_in_a_job_that_goes_on_is_announced_once():
    texts = told(*({"problems": (problem("mismatch", 2),) * has} for has in (1, 1, 0, 1)))
    assert texts == ["mismatch (2,).", "", "", ""]


def test_a_wait_for_a_rank_at_work_is_announced_once():
    announcer, told = Announcer(), []
    for notes in ((), ("At work on rank 0: 10 s.",), ("At work on rank 0: 11 s.", "Other."), ()):
        summary = Summary(metadata=RunMetadata(None, 4, None, "cpu", "gloo", "", "a", notes))
        news = announcer.news(State(SimpleNamespace(folder=Path("a"), starting=False), summary))
        told += news.lines() if news and not news.change else []
    assert told == ["At work on rank 0: 10 s."]


def test_a_job_in_start_up_is_not_said_to_be_running():
    announcer, changes = Announcer(), []
    for run, starting in (("logs", True), ("logs/run-1", False)):
        summary = Summary(metadata=RunMetadata(None, 4, None, "cpu", "gloo", "", run, ()), status="running")
        changes.append(
            announcer.news(State(SimpleNamespace(folder=Path(run), starting=starting), summary)).change
        )
    assert changes == ["A job on 4 ranks, in logs: starting.", "A job on 4 ranks, in logs/run-1: running."]


def test_growing_memory_is_announced_once_it_has_lasted_or_is_about_to_run_out():
    def growth(seen, left):
        evidence = {"place": "host", "seen_for_s": seen, "limit_in_s": left}
        return {"findings": (Finding("memory", (0,), 0, None, 4, "grows.", "", "memory_growth", evidence),)}

    assert told(*(growth(seen, 600) for seen in (4, 8, 12, 16))) == ["", "", "", "grows."]
    assert told(growth(4, 20), growth(6, 18)) == ["", "grows."]
