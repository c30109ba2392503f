"""Starts a module on several local ranks, for the commands that bring their own program."""

import os
import signal
import subprocess
import sys

from rankwise._common.addresses import free_port
from rankwise._common.errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common.variable import request
from rankwise.launcher._common.cores import threads_per_rank


def start_ranks(module: str, args: list[str], *, ranks: int, backend: str | None) -> int:
    """Run `python -m module args` on `ranks` local processes, and return the job's exit status."""
    if ranks < 1:
        raise InputError(f"--ranks must be 1 or more, not {ranks}.")
    if request()[1]:
        get_accelerator()._require()  # fail once here, not on every rank
    if (backend or "").strip().lower() in ("mpi", "rankwise_mpi"):
        return _under_mpiexec([sys.executable, "-m", module, *args], ranks)
    if backend is not None:
        require_usable(backend)
    from rankwise.cli import _run

    here = ["--hostfile=", "--num_gpus", str(ranks)]  # a cluster's default hostfile would add its other hosts
    return _run.main([*here, "--no_local_rank", "--quiet", "--module", module, *args])


def require_usable(backend: str) -> None:
    """Raise unless the backend is installed and carries the accelerator's tensors, or can stage them."""
    import torch.distributed as dist

    from rankwise.comm._bootstrap.startup import require_backend

    name, accelerator = require_backend(backend), get_accelerator()
    devices = dist.Backend.backend_capability.get(name, ["cpu"])
    if name != accelerator.communication_backend_name() and not {"cpu", accelerator.name} & set(devices):
        raise InputError(
            f"The {name} backend needs a {' or '.join(devices)} device, and the accelerator here is "
            f"{accelerator.name}. Leave out --backend; `rankwise doctor` says which devices were found."
        )


def _under_mpiexec(program: list[str], ranks: int) -> int:
    from rankwise.comm.backends._installed import mpi_library, mpiexec

    library = mpi_library()
    options = ["--oversubscribe", "--bind-to", "none"] if library.family == "openmpi" else []
    command = [str(mpiexec(library)), *options, "-n", str(ranks), *program]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port("127.0.0.1"))}
    env.setdefault("I_MPI_PIN", "0")  # unbound, like ranks that our own launcher starts
    env.setdefault("OMP_NUM_THREADS", str(threads_per_rank(ranks)))
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL) as job:
        previous = signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        try:
            status = job.wait()
        except KeyboardInterrupt:
            job.terminate()
            job.wait()
            raise
        finally:
            signal.signal(signal.SIGTERM, previous)
    return status if status >= 0 else 128 - status
