"""What reaches the console and the logs."""

import collections
import contextlib
import fcntl
import os
import re
import select
import signal
import subprocess
import termios

from hypothesis import given
from hypothesis import strategies as st

from rankwise.launcher._rank_logs import RankLogs
from rankwise.launcher._screen import HOLD_FOR, Screen
from support.launcher import wait_until


def test_lines_stay_whole_and_on_their_own_stream(shell):
    shell.write(
        "chatter.py",
        """
        import os
        digit = os.environ["RANK"].encode()
        for size in (1, 50, 5000) * 30 + (200_000,):
            for fd in (1, 2):
                rest = digit * size
                while rest:
                    rest = rest[os.write(fd, rest) :]
                os.write(fd, b"%d\\n" % (fd + 6))
        """,
    )
    done = shell.run("--num_gpus", 3, "--prefix_output", "-q", "chatter.py")
    for output, end in ((done.stdout, 7), (done.stderr, 8)):
        sizes = (1, 50, 5000) * 30 + (200_000,)
        expected = [f"[rank {rank}] {str(rank) * size}{end}" for rank in range(3) for size in sizes]
        # On a stalled machine rank 0's unfinished line may be shown, and then shown again in full.
        whole = [line for line in output.splitlines() if not re.fullmatch(r"\[rank 0\] 0+", line)]
        assert collections.Counter(whole) == collections.Counter(expected)


def test_one_ranks_bytes_pass_unchanged(shell):
    shell.write("binary.py", "import sys; sys.stdout.buffer.write(bytes(range(256)) * 4000)")
    launcher = shell.start("--num_gpus", 1, "binary.py")
    assert launcher.communicate(timeout=60)[0] == bytes(range(256)) * 4000


def test_a_log_holds_both_streams_while_the_rank_still_runs(shell):
    shell.write("slow.py", "import sys; print('out'); print('err', end='', file=sys.stderr); input()")
    shell.start("--num_gpus", 1, "--enable_each_rank_log", "new/logs", "slow.py", stdin=subprocess.PIPE)
    (log,) = wait_until(lambda: list(shell.folder.glob("new/logs/*.log")), "the log")
    assert re.fullmatch(r"20\d{12}_rank0\.log", log.name)
    wait_until(lambda: log.read_text() == "out\nerr", "the text")


def test_a_name_that_is_taken_moves_all_of_a_hosts_logs_to_the_next_second(tmp_path):
    (tmp_path / "20251231235959_rank3.log").write_text("precious")
    logs = RankLogs(str(tmp_path), range(2, 4), "20251231235959")
    names = ["20251231235959_rank3.log", "20260101000000_rank2.log", "20260101000000_rank3.log"]
    assert sorted(os.listdir(tmp_path)) == names
    logs.discard()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_progress_bar_and_a_breakpoint_work_on_a_terminal(shell):
    shell.write(
        "debug.py",
        """
        import os, sys, time
        if os.environ["RANK"] == "0":
            print(f"\\rtty={sys.stderr.isatty()} 50%", end="", file=sys.stderr)
            while not os.path.exists("go"):
                time.sleep(0.01)
            breakpoint()
        time.sleep(300)
        """,
    )
    ours, theirs = os.openpty()
    modes, seen = termios.tcgetattr(theirs), bytearray()

    def expect(text):
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], f"{text} is not in {seen}"
            seen.extend(os.read(ours, 4096))
        del seen[: seen.index(text) + len(text)]

    with contextlib.ExitStack() as ends:
        ends.callback(os.close, ours)
        ends.callback(os.close, theirs)
        terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": True}
        launcher = shell.start(
            "--num_gpus", 2, "debug.py", **terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        )
        expect(b"\rtty=True 50%")
        shell.write("go", "")
        expect(b"(Pdb) ")
        os.write(ours, b"p 6 * 7\n")
        expect(b"42\r\n(Pdb) ")
        launcher.terminate()
        assert launcher.wait(60) == 128 + signal.SIGTERM
        assert termios.tcgetattr(ours) == modes


class Display:
    def __init__(self, is_terminal=False):
        self.text = bytearray()
        self.screen = Screen(self.text.extend, is_terminal)


def test_whole_lines_wait_behind_an_unfinished_one_but_not_for_ever():
    display = Display()
    display.screen.write(0, b"loading", 0, b"[0] ", eager=True)
    display.screen.tick(0.2)
    display.screen.write(1, b"hello\n", 0.3, b"[1] ")
    assert display.text == b"[0] loading"
    display.screen.tick(0.3 + HOLD_FOR + 0.01)
    display.screen.write(0, b" done\nnext\n", 5)
    assert display.text == b"[0] loading\n[1] hello\n[0] loading done\n[0] next\n"


def test_on_a_terminal_a_bar_makes_way_for_a_line_and_is_drawn_again():
    display = Display(is_terminal=True)
    display.screen.write(1, b"\r10%\r20%", 0, b"[1] ")
    display.screen.tick(0.2)
    display.screen.write(0, b"hello\n", 0.3, b"[0] ")
    display.screen.tick(0.5)
    assert display.text == b"\r[1] 10%\r[1] 20%\r\x1b[K[0] hello\n\r[1] 20%"


def test_last_words_without_a_line_break_are_neither_lost_nor_joined():
    display = Display()
    display.screen.write(1, b"one", 0)
    display.screen.write(2, b"two", 0)
    display.screen.close(end_line=False)
    assert display.text == b"one\ntwo"


@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", max_size=6), st.sampled_from([0, 0.2, 3]))))
def test_every_line_is_shown_whole_and_in_order_however_writes_are_cut_and_timed(writes):
    display, now, written = Display(), 0, collections.defaultdict(str)
    for writer, text, pause in [*writes, *((writer, "\n", 0) for writer in range(3))]:
        written[writer] += (text := text.replace("\n", "$\n"))
        display.screen.write(writer, text.encode(), now, b"%d:" % writer, eager=writer == 0)
        display.screen.tick(now := now + pause)
    display.screen.close(end_line=False)
    lines = display.text.decode().splitlines()
    assert all(re.fullmatch(r"0:[ab]+|\d:[ab]*\$", line) for line in lines)
    for writer, text in written.items():
        assert [line[2:] for line in lines if line[0] == str(writer) and line[-1] == "$"] == text.splitlines()
