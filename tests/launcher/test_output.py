"""What reaches the console and the logs."""

import collections
import contextlib
import fcntl
import os
import re
import resource
import select
import signal
import subprocess
import termios

import psutil
import pytest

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


def test_tee_prints_each_stream_and_logs_both_and_the_added_argument_is_owned_up_to(shell):
    shell.write("strict.py", "import argparse; print('out'); argparse.ArgumentParser().parse_args()")
    done = shell.run("--num_gpus", 1, "--enable_each_rank_log", "logs", "--tee", "-q", "strict.py")
    (log,) = shell.folder.glob("logs/*")
    printed, _, report = done.stderr.partition("rankwise run: ")
    assert (done.returncode, done.stdout) == (2, "out\n")
    assert printed.endswith("unrecognized arguments: --local_rank=0\n")
    assert log.read_text().replace("out\n", "") == printed != log.read_text()
    assert "Put --no_local_rank before the script" in report


def rescued(shell):
    (path,) = shell.home.glob("rankwise-output-*")
    assert path.stat().st_mode & 0o777 == 0o600
    return path


def test_output_for_a_full_disk_is_saved_elsewhere_and_the_status_says_so(shell):
    shell.write("talks.py", "print('the result'); open('finished', 'w')")
    with open("/dev/full", "w") as full:
        done = shell.run("--num_gpus", 1, "talks.py", stdout=full, env={"TMPDIR": str(shell.home)})
        assert shell.run("--dry_run", "talks.py", stdout=full).stderr.endswith("No space left on device.\n")
    assert (done.returncode, rescued(shell).read_text()) == (1, "the result\n")
    assert (shell.folder / "finished").exists()
    assert f"standard output: No space left on device. That output is in {rescued(shell)}." in done.stderr


def test_a_full_disk_under_both_streams_stops_no_job_and_hides_no_failure(shell):
    shell.write("fails.py", "raise SystemExit(7)")
    with open("/dev/full", "w") as full:
        flags = ["--num_gpus", 1, "--save_pid", "--node_rank", 0]
        done = shell.run(*flags, "fails.py", stdout=full, stderr=full, env={"TMPDIR": str(shell.home)})
    assert done.returncode == 7
    assert "exited with status 7" in rescued(shell).read_text()


@pytest.mark.parametrize("room_again", [False, True])
def test_a_rank_outlives_its_full_log_and_no_line_is_lost(shell, room_again):
    shell.write("talks.py", "print('a' * 1499); input(); print('the end')")
    launcher = shell.start(
        *["--num_gpus", 1, "-q", "--enable_each_rank_log", "logs", "talks.py"],
        stdin=subprocess.PIPE,
        env={"TMPDIR": str(shell.home), "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY)),
    )
    assert re.search(
        rb"Cannot write .*_rank0.log: File too large. The job goes on", launcher.stderr.readline()
    )
    for process in psutil.Process(launcher.pid).children(recursive=True) if room_again else ():
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    done = shell.finish(launcher, b"\n")
    (log,) = shell.folder.glob("logs/*")
    rest = "" if room_again else rescued(shell).read_text()
    assert (done.returncode, log.read_text() + rest) == (int(not room_again), "a" * 1499 + "\nthe end\n")
    assert (f"508.0 B could not be written to {log}" in done.stderr) != room_again


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_standard_stream_is_taken_for_dev_null(shell, closed):
    shell.write("talks.py", "import sys; print(sys.stdin.read() + 'out'); sys.exit(7)")
    command = shell.command("--num_gpus", 1, "--node_rank", 0, "talks.py")
    done = shell.finish(shell.spawn(["sh", "-c", f'exec "$@" {closed}', "sh", *command]))
    assert (done.returncode, done.stdout) == (7, "" if ">&-" in closed.split() else "out\n")
    assert "Traceback" not in done.stderr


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
