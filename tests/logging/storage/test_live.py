"""The state that a running rank keeps in place, and following a run as it is written."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.logging._model.records import Group, Identity
from rankwise.logging._recording.recorder import MAX_DESTROYED_GROUPS
from rankwise.logging._storage import live
from rankwise.logging._storage.follower import Follower
from rankwise.logging._storage.format import encode_state
from rankwise.logging._storage.reader import read_run
from rankwise.logging._storage.writer import LogWriter
from support.feed import Feed
from support.synthetic import RUN, rank_log

STATES = st.fixed_dictionaries(
    {key: st.sampled_from([0, 1, "a" * 400, os.urandom(900).hex()]) for key in ("a", "b", "profile")}
)


@given(st.lists(st.tuples(STATES, st.integers(0, 4)), min_size=1, max_size=12))
def test_a_writer_that_fails_at_any_write_leaves_its_last_whole_state(tmp_path_factory, writes):
    path = tmp_path_factory.getbasetemp() / "rank0.live"
    file, expected, real = live.LiveFile(path, 0, is_local=True), None, live.write_all
    for state, allowed in writes:
        budget = iter(range(allowed))

        def failing(descriptor, data, offset, budget=budget):
            if next(budget, None) is None:
                real(descriptor, data[: len(data) // 2 * (offset > 0)], offset)
                raise OSError
            real(descriptor, data, offset)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(live, "write_all", failing)
            try:
                file.write(state, 0)
                expected = state
            except OSError:
                pass
        assert (live.read_state(path, 2**20) if path.stat().st_size else None) == expected
        assert path.stat().st_size < 16_000


@pytest.fixture
def running(tmp_path):
    """A function that makes calls and returns once they are in the files, and the writer."""
    feed = Feed(100)
    writer = LogWriter(tmp_path, RUN, feed.recorder, Identity(0, 4), 100)
    follower, made = Follower(tmp_path, 10), []

    def add(count):
        made.extend(feed.add(len(made), 1000) for _ in range(count))
        while follower.pulse().progress < len(made):
            writer.flush_now()

    yield add, follower, writer
    writer.close()


def test_a_follower_reads_what_a_fresh_reading_does(tmp_path, running):
    add, follower, writer = running
    for count in (30, 0, 90, 7):
        add(count)
        assert follower.read().job.logs[0].calls.tolist() == read_run(tmp_path).job.logs[0].calls.tolist()
    assert follower.read(calls=False).job.logs[0].calls["bytes"].tolist() == list(range(95, 127))
    assert not follower.pulse().ended
    writer.close()
    assert follower.pulse().ended
    assert sorted(path.suffix for path in tmp_path.glob("*/*")) == [".calls", ".json", ".stacks"]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"RWLIVE\0\0" + b"x" * 99)])
def test_a_rank_without_its_live_file_is_not_read_as_it_began(tmp_path, running, damage):
    running[0](5)
    (copy := tmp_path / "copy" / RUN).mkdir(parents=True)
    for path in (tmp_path / RUN).iterdir():
        (copy / path.name).write_bytes(path.read_bytes())
    damage(copy / "rank0.live")
    with pytest.raises(ValueError, match=r"its newer state, rank0.live, is (missing|damaged)"):
        read_run(copy)


def test_a_state_is_no_larger_in_a_larger_mesh():
    def size(*shape):
        mesh = np.arange(np.prod(shape)).reshape(shape)
        slices = mesh, mesh[0, 0], mesh[:, 0, 0], mesh[:, 0]
        groups = [Group(str(name), own.ravel().tolist()) for name, own in enumerate(slices)]
        calls = Feed(1).recorder.latest(0)
        return len(encode_state(rank_log(0, mesh.size, calls, groups)))

    assert size(256, 8, 8) - size(4, 2, 2) < 30  # the numbers have more digits


def test_destroyed_groups_give_up_their_codes_and_their_calls_are_not_matched(tmp_path):
    feed = Feed(100)
    writer = LogWriter(tmp_path, RUN, feed.recorder, Identity(0, 4), 100)
    feed.add(8, 1000)
    feed.recorder.release_group(0)
    for name in range(3000):
        feed.recorder.release_group(feed.recorder.group_code(Group(f"temporary {name}", (0, 1))))
    feed.add(16, 1000)
    writer.close()
    assert len(feed.recorder.groups) == MAX_DESTROYED_GROUPS
    assert read_run(tmp_path).job.logs[0].calls[["bytes", "number"]].tolist() == [(8, -1), (16, 0)]


@pytest.mark.parametrize("earlier", [10, 60])
def test_many_runs_in_one_folder_draw_a_warning_and_none_is_deleted(tmp_path, caplog, earlier):
    for number in range(earlier):
        (tmp_path / f"run-{number}").mkdir()
    LogWriter(tmp_path, RUN, Feed(1).recorder, Identity(0, 4), 1).close()
    assert ("holds 61 runs" in caplog.text, len(list(tmp_path.iterdir()))) == (earlier == 60, earlier + 1)
