"""What the launcher says about a job that failed."""

import pytest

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


@pytest.mark.parametrize(
    ("line", "is_refusal"),
    [
        ("train.py: error: unrecognized arguments: --local_rank=0", True),
        ("Error: No such option: --local_rank", True),
        ("FATAL Flags parsing error: Unknown command line flag 'local_rank'", True),
        ("ValueError: invalid literal for int() with base 10: '--local_rank=0'", True),
        ("usage: train.py [--local_rank LOCAL_RANK]", False),
        ("arguments: ['--local_rank=0']", False),
        ("KeyError: 'local_rank'", False),
    ],
)
def test_a_refusal_of_the_argument_that_we_added_is_explained(line, is_refusal):
    failures = [RankFailure(0, "a", 2, line.encode(), "")]
    assert ("--no_local_rank" in summarize(failures, 0, added_local_rank=True)[1]) == is_refusal
    assert "--no_local_rank" not in summarize(failures, 0)[1]
