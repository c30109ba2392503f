"""What the launcher says about a job that failed."""

from rankwise.launcher._controller.failure_report import RankFailure, summarize


def test_the_report_shows_a_bars_last_frame_and_explains_a_wrappers_status():
    failures = [
        RankFailure(4, "a", 137, b"\r10%\r90%\nKilled\n", ""),
        *(RankFailure(n, "b", 1, b"", "") for n in (7, 0, 1)),
    ]
    lines = summarize(failures, 0)[1].splitlines()
    assert lines[0].startswith(
        "rank 4 on a exited with status 137, as a shell does when its command gets SIGKILL"
    )
    assert lines[1:] == ["Its last lines:", "  | 90%", "  | Killed", "Also failed: ranks 0, 1 and 7."]
