"""Each backend between two hosts, which are network namespaces, started by a real Slurm."""

import contextlib
import sys

import pytest

from rankwise.comm.backends._installed import mpi_library
from support import backend_jobs
from support.launcher import Shell

SCRIPT = """
import socket, sys, torch, rankwise.comm as dist
dist.init_distributed(sys.argv[1], verbose=False)
rank = dist.get_rank()
dist.all_reduce(total := torch.full((300_000,), rank + 1.0))
dist.all_gather_object(hosts := [None] * 3, socket.gethostname())
pair, halves = dist.new_group([1, 2]), torch.ones(300_000).bfloat16()
if rank:
    dist.all_reduce(halves, group=pair)
if rank != 1:
    dist.send(halves, 0) if rank else dist.recv(halves, 2)
if rank == 0:
    print("result", total.unique().item(), halves.unique().item(), *hosts)
"""


@backend_jobs.thorough
def test_a_job_spans_hosts_under_srun(backend, cluster, tmp_path):
    family = mpi_library().family if backend == "mpi" else None
    if family == "openmpi":
        pytest.skip("Debian's Slurm cannot load PMIx, which Open MPI needs, without its development package.")
    wiring = ["--mpi=pmi2"] if family else []
    # The hosts share a kernel, so the libraries must be told not to take them for one.
    env = {"UCX_TLS": "tcp,self", "FI_TCP_IFACE": "eth0"} | cluster.slurm()
    with contextlib.closing(Shell(tmp_path, cluster.enter("head"))) as shell:
        shell.write("job.py", SCRIPT)
        done = shell.finish(
            shell.spawn(["srun", *wiring, "-N2", "-n3", sys.executable, "job.py", backend], env=env)
        )
    assert (done.returncode, "result 6.0 2.0 alpha alpha beta" in done.stdout) == (0, True), (
        done.stdout + done.stderr
    )
