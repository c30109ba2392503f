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
