"""How a job on one host ends, on real processes."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from support.launcher import alive, wait_until


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        ("sys.exit(3)", 3, ["exited with status 3."]),
        ("raise ValueError('bad batch')", 1, ["exited with status 1.", "  | ValueError: bad batch\n"]),
        ("import ctypes; ctypes.string_at(0)", 139, ["killed by SIGSEGV (a segmentation fault"]),
        ("os.kill(os.getpid(), 9)", 137, ["killed by SIGKILL (out of memory?"]),
    ],
)
def test_the_first_rank_to_fail_is_named_and_the_others_are_stopped(shell, action, status, words):
    launcher, family = shell.family(
        3, "--num_gpus", 3, "--enable_each_rank_log", "logs", "--quiet", "--grace_period", 60
    )
    shell.write("go", f"if rank == 1: {action}")
    done = shell.finish(launcher)
    (log,) = shell.folder.glob("logs/*_rank1.log")
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("rankwise run: rank 1 on localhost")
    for expected in [*words, socket.gethostname(), "  | rank 1 is up\n", f"Its log: {log}\n"]:
        assert expected in done.stderr
    assert "rank 0" not in done.stderr
    assert "rank 2" not in done.stderr
    assert [shell.signals(rank) for rank in range(3)] == [["SIGTERM"], [], ["SIGTERM"]]
    assert not alive(family)


def test_ranks_and_children_that_ignore_sigterm_are_killed_and_not_blamed(shell):
    launcher, family = shell.family(2, "--num_gpus", 2, "--grace_period", 0.1, stubborn=True)
    shell.write("go", "if rank == 1: sys.exit(3)")
    done = shell.finish(launcher)
    assert done.returncode == 3
    assert "SIGKILL" not in done.stderr
    assert not alive(family)


def test_a_rank_that_only_lost_its_peer_is_not_blamed_for_exiting_first(shell):
    shell.write(
        "sitecustomize.py",
        """
        from rankwise.launcher._agent import supervisor
        from rankwise.launcher._controller import attempt
        attempt._ROOT_CAUSE_WAIT *= 3600  # however slow the machine is
        supervisor._STOP_TIMEOUT *= 3600
        """,
    )
    path = os.pathsep.join(filter(None, [str(shell.folder), shell.env.get("PYTHONPATH")]))
    launcher, family = shell.family(2, "--num_gpus", 2, env={"PYTHONPATH": path})
    shell.write(
        "go",
        f"""
        if rank == 0:
            sys.exit("RuntimeError: Connection closed by peer [127.0.0.1]:4000")
        while os.path.exists("/proc/{family[0].pid}"):
            time.sleep(0.01)
        time.sleep(0.1)
        os._exit(5)
        """,
    )
    done = shell.finish(launcher)
    assert done.returncode == 5
    assert "rankwise run: rank 1 on" in done.stderr
    assert "Also failed: rank 0." in done.stderr


def test_children_end_with_a_job_that_succeeds_and_an_early_rank_stops_nobody(shell):
    launcher, family = shell.family(2, "--num_gpus", 2)
    wait = f"while rank and os.path.exists('/proc/{family[0].pid}'): time.sleep(0.01)"
    shell.write("go", f"{wait}\nprint('finished'); sys.exit(0)")
    done = shell.finish(launcher)
    assert (done.returncode, done.stdout.count("finished\n")) == (0, 2)
    assert not alive(family)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_launchers_group_reaches_each_rank_once(shell, number):
    launcher, family = shell.family(2, "--num_gpus", 2, start_new_session=True)
    os.killpg(launcher.pid, number)
    done = shell.finish(launcher)
    assert done.returncode == 128 + number
    assert done.stderr.endswith(f"The job was stopped by {number.name}.\n")
    assert [shell.signals(0), shell.signals(1)] == [[number.name]] * 2
    assert not alive(family)


def test_sigkill_follows_after_the_grace_period(shell):
    launcher, family = shell.family(2, "--num_gpus", 2, "--grace-period", 0.3, stubborn=True)
    launcher.terminate()
    assert shell.finish(launcher).returncode == 143
    assert not alive(family)


def test_ranks_work_on_through_the_grace_period_until_a_second_ctrl_c(shell):
    launcher, family = shell.family(1, "--num_gpus", 1, "--grace_period", 3600, stubborn=True)
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: shell.signals(0), "the signal")
    shell.write("go", "time.sleep(0.3); open('checkpoint', 'w')")
    wait_until((shell.folder / "checkpoint").exists, "the checkpoint")
    launcher.send_signal(signal.SIGINT)
    assert shell.finish(launcher).returncode == 130
    assert not alive(family)


@pytest.mark.parametrize("victim", ["launcher", "group", "watchdog", "supervisor"])
def test_nothing_survives_sigkill(shell, victim):
    launcher, family = shell.family(
        2, "--num_gpus", 2, "--grace_period", 0.1, stubborn=True, start_new_session=True
    )
    supervisor, watchdog = family[0].parents()[:2]
    target = {"launcher": launcher.pid, "group": -launcher.pid, "watchdog": watchdog.pid}
    os.kill(target.get(victim, supervisor.pid), signal.SIGKILL)
    done = shell.finish(launcher)
    assert done.returncode != 0
    assert victim in target.keys() - {"watchdog"} or "The job lost localhost" in done.stderr
    wait_until(lambda: not alive([*family, supervisor, watchdog]), "every process to end")


def test_a_bystander_with_the_same_command_line_is_left_alone(shell):
    bystander = shell.spawn(["sleep", "300"])
    launcher, _ = shell.family(1, "--num_gpus", 1)
    launcher.terminate()
    shell.finish(launcher)
    assert bystander.poll() is None


def test_a_warning_signal_nohup_and_ctrl_z_do_not_end_the_job(shell):
    ignore_hangup = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)  # noqa: E731
    launcher, (rank, *_) = shell.family(1, "--num_gpus", 1, preexec_fn=ignore_hangup)
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGUSR1)
    assert wait_until(lambda: shell.signals(0), "the signal") == ["SIGUSR1"]
    launcher.send_signal(signal.SIGTSTP)
    both = (rank, psutil.Process(launcher.pid))
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both), "the job to pause")
    launcher.send_signal(signal.SIGCONT)
    shell.write("go", "sys.exit(0)")
    assert shell.finish(launcher).returncode == 0


def test_a_console_that_nobody_reads_does_not_keep_the_job_from_stopping(shell):
    launcher, family = shell.family(2, "--num_gpus", 2, "--grace_period", 0.1)
    shell.write("go", "open('flooding', 'w')\nwhile True: os.write(1, b'x' * 9999 + b'\\n')")
    wait_until((shell.folder / "flooding").exists, "the output")
    launcher.terminate()
    wait_until(lambda: not alive(family), "the ranks to end")


def test_the_job_ends_when_its_reader_leaves(shell):
    launcher, family = shell.family(1, "--num_gpus", 1)
    launcher.stdout.close()
    shell.write("go", "print('into the void')")
    assert launcher.wait(60) == 141
    assert not alive(family)


def test_jobs_that_start_together_get_their_own_ports_and_logs(shell):
    shell.write("stay.py", "exec(open('show.py').read())\nsys.stdin.read()")
    flags = ["--num_gpus", 2, "--enable_each_rank_log", "logs"]
    jobs = [shell.start(*flags, "stay.py", job, stdin=subprocess.PIPE) for job in range(3)]
    wait_until(
        lambda: sum(log.stat().st_size > 0 for log in shell.folder.glob("logs/*.log")) == 6, "the logs"
    )
    assert [shell.finish(job).returncode for job in jobs] == [0] * 3
    ranks = {log.name: json.loads(log.read_text()) for log in shell.folder.glob("logs/*")}
    seen = {(rank["argv"][1], name[:14], rank["env"]["MASTER_PORT"]) for name, rank in ranks.items()}
    assert len(seen) == 3
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3, 3]


def test_a_port_that_another_job_has_been_promised_is_refused(shell):
    _, (rank, *_) = shell.family(1, "--num_gpus", 1)
    port = rank.environ()["MASTER_PORT"]
    assert f"Port {port} is in use" in shell.refusal("--num_gpus", 1, "--master_port", port, "show.py")
    with socket.create_server(("127.0.0.1", int(port))):
        pass  # the job's own rank 0 can still bind it


def test_save_pid_names_the_process_to_signal(shell):
    launcher, _ = shell.family(1, "--num_gpus", 1, "--save_pid")
    path = f"/tmp/{launcher.pid}.deepspeed"
    with open(path) as file:
        os.kill(int(file.read()), signal.SIGTERM)
    assert path in shell.finish(launcher).stderr
    assert not os.path.exists(path)
