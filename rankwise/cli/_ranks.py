"""Starts a module on several local ranks, for the commands that bring their own program."""

import dataclasses
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from rankwise._common import loopback
from rankwise._common.addresses import free_port
from rankwise._common.errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common.variable import request
from rankwise.accelerator._selection import accelerator_for_launching
from rankwise.cli._run import start
from rankwise.launcher._common.cores import threads_per_rank
from rankwise.launcher._common.devices import limit_devices
from rankwise.launcher._plan.options import Options


def start_ranks(module: str, args: list[str], *, ranks: int, backend: str | None, share: bool = False) -> int:
    """Run `python -m module args` on `ranks` local processes, and return the job's exit status.

    Each rank gets a device of its own, or with `share` they all get the first.
    """
    if ranks < 1:
        raise InputError(f"--ranks must be 1 or more, not {ranks}.")
    if request()[1]:
        get_accelerator()._require()  # fail once here, not on every rank
    if (backend or "").strip().lower() in ("mpi", "rankwise_mpi"):
        return _under_mpiexec([sys.executable, "-m", module, *args], [0] * ranks if share else range(ranks))
    if backend is not None:
        require_usable(backend)
    # A cluster's default hostfile would add its other hosts.
    here = Options(module, args, hostfile="", num_gpus=ranks, share_device=share)
    return start(dataclasses.replace(here, module=True, no_local_rank=True, log_level="error"))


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


def _under_mpiexec(program: list[str], slots: Sequence[int]) -> int:
    from rankwise.comm.backends._installed import mpi_library, mpiexec

    library, ranks = mpi_library(), len(slots)
    options = ["--oversubscribe", "--bind-to", "none"] if library.family == "openmpi" else []
    command = [str(mpiexec(library)), *options, "-n", str(ranks), *program]
    env = (
        loopback.variables()
        | dict(os.environ)
        | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port("127.0.0.1"))}
    )
    limit_devices(accelerator_for_launching(), env, slots)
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
