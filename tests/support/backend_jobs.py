"""Jobs on the mpi, ccl and shm backends. mpi's ranks are started by the mpiexec of the library in use."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from functools import cache
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

import psutil
import pytest

from rankwise._common.addresses import free_port
from support.ranks import Ranks, _serve

BACKENDS = ["shm", "mpi", "ccl"]

thorough = pytest.mark.skipif(not os.environ.get("RANKWISE_THOROUGH"), reason="slow: set RANKWISE_THOROUGH=1")

# Keeps each MPI to shared memory and loopback, and lets Open MPI run as root and on too few cores.
MPI_ENV = {
    "UCX_TLS": "self,sm",
    "HYDRA_IFACE": "lo",
    "I_MPI_FABRICS": "shm",
    "I_MPI_HYDRA_IFACE": "lo",
    "I_MPI_PIN": "0",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


@cache
def _availability():
    from rankwise.comm.backends._installed import availability

    return {found.name: found for found in availability()}


def need(backend):
    found = _availability().get(backend)
    if found and not found.available:
        pytest.skip(found.reason)


@cache
def mpiexec():
    from rankwise.comm.backends import _installed

    return str(_installed.mpiexec(_installed.mpi_library()))


def environment(**extra):
    own = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    own |= {"OMP_NUM_THREADS": 1, "PYTHONPATH": Path(__file__).parents[1]}
    return os.environ | MPI_ENV | {name: str(value) for name, value in (own | extra).items()}


def _end(process):
    """Kill a process that we started, and all that it started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class MpiRanks(Ranks):
    """`Ranks` under mpiexec."""

    def __init__(self, size):
        self.size = size
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
            command = [mpiexec(), "-n", str(size), sys.executable, "-m", __name__, listener.address]
            self.starter = subprocess.Popen(command, env=environment(), stdin=subprocess.DEVNULL)
            pipes = [listener.accept() for _ in range(size)]
        self.pipes = sorted(pipes, key=lambda pipe: pipe.recv())

    @property
    def alive(self):
        return self.starter.poll() is None

    def close(self):
        if self.alive:
            _end(self.starter)
        for pipe in self.pipes:
            pipe.close()


def unstarted(backend, size):
    need(backend)
    return MpiRanks(size) if backend == "mpi" else Ranks(size)


def start(backend):
    import rankwise.comm as dist

    dist.init_distributed(backend, verbose=False)


def check_briefly():
    """`check_backend` on thousands of elements, not a million, where the transport is not what is tested."""
    from rankwise.testing import check_backend

    with mock.patch("rankwise.testing._backend_checks._MILLION", 5000):
        check_backend()


def with_small_shm(mebibytes, command):
    """Run `command` with a /dev/shm of its own, and return what it printed."""
    mount = f'mount -t tmpfs -o size={mebibytes}m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("Mounting a private /dev/shm needs root.")
    done = subprocess.run(
        [*private, *command], env=environment(), capture_output=True, text=True, timeout=120
    )
    return done.stdout + done.stderr


def run_script(backend, size, source, folder):
    """Run `source` in new interpreters, to their real exit: the statuses (or mpiexec's) and all output."""
    need(backend)
    script = folder / "script.py"
    prelude = f"import os, sys, time, torch, rankwise.comm as dist\ndist.init_distributed({backend!r})\n"
    script.write_text(f"{prelude}rank = dist.get_rank()\n{textwrap.dedent(source)}")
    env = environment()
    if backend == "mpi":
        launches = [([mpiexec(), "-n", str(size)], env)]
    else:
        ranks = (
            {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size)
        )
        launches = [([], env | own) for own in ranks]
    with open(folder / "output", "a") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        processes = [
            subprocess.Popen([*head, sys.executable, script], env=own, **streams) for head, own in launches
        ]
    try:
        deadline = time.monotonic() + 90
        statuses = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
    except subprocess.TimeoutExpired:
        pytest.fail(f"The job hung:\n{(folder / 'output').read_text()}")
    finally:
        for process in processes:
            if process.poll() is None:
                _end(process)
    return statuses, (folder / "output").read_text()


def rankwise(*arguments, **env):
    command = [sys.executable, "-m", "rankwise", *map(str, arguments)]
    return subprocess.run(command, env=environment(**env), capture_output=True, text=True, timeout=200)


if __name__ == "__main__":
    connection = Client(sys.argv[1])
    connection.send(int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]))
    _serve(connection, {})
