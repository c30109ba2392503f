"""Running `rankwise run` as a user does, and the programs that its tests use as ranks."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

IS_THOROUGH = bool(os.environ.get("RANKWISE_THOROUGH"))
thorough = pytest.mark.skipif(not IS_THOROUGH, reason="slow: set RANKWISE_THOROUGH=1")

_GLOOS_GREETING = re.compile(r"^.*(\[Gloo\] Rank|peer ranks).*\n", re.MULTILINE)  # in torch 2.8
# Prints everything that a rank was given.
SHOW = """
import json, os, socket, sys
print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(),
                  "host": socket.gethostname(), "cores": sorted(os.sched_getaffinity(0))}))
"""

# Starts a worker and a daemon that has left its session, then waits for the file `go` and runs what it holds.
FAMILY = """
import os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
def note(number, _):
    open(f"got.{rank}", "a").write(signal.Signals(number).name + " ")
    if "stubborn" not in sys.argv and number != signal.SIGUSR1:
        os._exit(0)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, note)
worker = subprocess.Popen(["sleep", "300"])
script = "trap '' TERM; " * ("stubborn" in sys.argv) + "sleep 300 >/dev/null & echo $!"
daemon = subprocess.check_output(["sh", "-c", script], start_new_session=True)
with open(f"new.{rank}", "w") as file:
    file.write(f"{os.getpid()} {worker.pid} {int(daemon)}")
print(f"rank {rank} is up")
os.rename(f"new.{rank}", f"pids.{rank}")
while not os.path.exists("go"):
    time.sleep(0.02)
exec(open("go").read())
time.sleep(300)
"""

# Starts a job in each of the ways that it is given. Each rank prints the addresses that it then listens on.
LISTENS = """
import json, os, sys, psutil, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
for way in sys.argv[1:]:
    if "://" in way:
        dist.init_process_group("gloo", way, rank=rank, world_size=size)
    else:
        import rankwise.comm
        rankwise.comm.init_distributed(way, verbose=False)
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == size
    sockets = psutil.Process().net_connections("inet")
    print(json.dumps([each.laddr.ip for each in sockets if each.status == "LISTEN"]))
    dist.barrier()
    dist.destroy_process_group()
"""

AWKWARD = [
    "$(echo hi)",
    '{"k":1}',
    "it's",
    "",
    "a b",
    "*",
    "%h",
    "\\n\n",
    "--",
    "--num",
    "-H",
    ":",
    "é\udcff",
]


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


class Shell:
    """A user's shell in an empty folder, with an empty home and few variables."""

    def __init__(self, folder, prefix=()):
        self.folder, self.prefix = folder / "work", list(prefix)
        self.home = folder / "home"
        self.folder.mkdir()
        self.home.mkdir()
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        self.env = {**kept, "HOME": str(self.home), "DS_ACCELERATOR": "cpu", "LANG": "C.UTF-8"}
        self._started, self._families = [], []
        self.write("show.py", SHOW)
        self.write("family.py", FAMILY)

    def write(self, name, text):
        draft = self.folder / ".draft"
        draft.write_text(textwrap.dedent(text))
        return draft.rename(self.folder / name)

    def command(self, *arguments):
        return [sys.executable, "-m", "rankwise", "run", *map(str, arguments)]

    def spawn(self, command, env=None, **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        }
        variables = {name: value for name, value in (self.env | (env or {})).items() if value is not None}
        where = [*self.prefix, f"--wd={self.folder}"] if self.prefix else []
        self._started.append(subprocess.Popen([*where, *command], cwd=self.folder, env=variables, **options))
        return self._started[-1]

    def start(self, *arguments, **options):
        return self.spawn(self.command(*arguments), **options)

    def finish(self, process, input=None):
        outputs = (each and each.decode(errors="replace") for each in process.communicate(input, timeout=120))
        outputs = (_GLOOS_GREETING.sub("", each or "") for each in outputs)
        return subprocess.CompletedProcess(process.args, process.returncode, *outputs)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def show(self, *flags, arguments=(), env=None):
        """What each rank was given, in rank order."""
        done = self.run(*flags, "show.py", *arguments, env=env)
        assert done.returncode == 0, done.stderr
        return sorted(map(json.loads, done.stdout.splitlines()), key=lambda rank: int(rank["env"]["RANK"]))

    def refusal(self, *arguments, env=None, status=1):
        """The error of a command that must start no rank."""
        done = self.run(*arguments, env=env)
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    def family(self, size, *flags, stubborn=False, arguments=(), **options):
        """A running job of `family.py`: the launcher, and each rank followed by its two children."""
        launcher = self.start(*flags, "family.py", *["stubborn"] * stubborn, *arguments, **options)
        files = [self.folder / f"pids.{rank}" for rank in range(size)]
        wait_until(lambda: launcher.poll() is not None or all(file.exists() for file in files), "the ranks")
        assert launcher.poll() is None, self.finish(launcher).stderr
        family = [psutil.Process(int(pid)) for file in files for pid in file.read_text().split()]
        self._families += family
        return launcher, family

    def signals(self, rank):
        path = self.folder / f"got.{rank}"
        return path.read_text().split() if path.exists() else []

    def close(self):
        for process in self._started:
            with process:
                process.kill()
        for process in alive(self._families):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
