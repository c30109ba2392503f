"""The names of the ranks' log files."""

import os

from rankwise.launcher._agent.output import RankLogs


def test_a_name_that_is_taken_moves_all_of_a_hosts_logs_to_the_next_second(tmp_path):
    (tmp_path / "20251231235959_rank3.log").write_text("precious")
    logs = RankLogs(str(tmp_path), range(2, 4), "20251231235959")
    names = ["20251231235959_rank3.log", "20260101000000_rank2.log", "20260101000000_rank3.log"]
    assert sorted(os.listdir(tmp_path)) == names
    logs.discard()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
