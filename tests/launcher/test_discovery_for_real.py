"""Rank discovery under the launchers themselves."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from rankwise._common.addresses import free_port
from support.cluster import ADDRESSES, need
from support.launcher import thorough, wait_until

# Loads discovery without the package around it, which would cost every rank an import of torch.
PROBE = """
import dataclasses, json, os, sys, types, rankwise
sys.modules["rankwise.comm"] = package = types.ModuleType("rankwise.comm")
package.__path__ = [os.path.join(rankwise.__path__[0], "comm")]
from rankwise.comm._bootstrap.discovery import discover, find_master
try:
    place = discover()
    found = [*dataclasses.astuple(place), *find_master(place), "mpi4py" in sys.modules]
except RuntimeError as error:
    sys.exit(str(error))
os.write(1, json.dumps(found).encode() + b"\\n")
"""
PYTHON = [sys.executable, "probe.py"]
HELLO = [sys.executable, str(Path(__file__).parents[2] / "examples" / "launch_hello.py")]


def mpich():
    path = Path(sys.executable).with_name("mpiexec.hydra")
    if not path.exists():
        pytest.skip("the mpich wheel is not installed")
    return [str(path)]


def open_mpi():
    need("mpirun.openmpi")
    quick = ["--mca", "btl", "tcp,self", "--mca", "pml", "ob1"]
    return ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *quick]


def execute(shell, command, **env):
    shell.write("probe.py", PROBE)
    return shell.finish(shell.spawn(command, env=env))


def probe(shell, command, **env):
    """Each rank's place, and what all must agree on: the address, the port and whether mpi4py was used."""
    done = execute(shell, command, **env)
    assert done.returncode == 0, done.stderr
    ranks = sorted(map(json.loads, done.stdout.splitlines()))
    (agreed,) = {tuple(rank[5:]) for rank in ranks}
    return [tuple(rank[:5]) for rank in ranks], agreed


@pytest.mark.parametrize(("mpirun", "name"), [(mpich, "MPICH"), (open_mpi, "Open MPI")])
@pytest.mark.slow
def test_mpirun_on_one_host_beats_an_outer_launcher_and_needs_no_mpi4py(login, mpirun, name):
    outer = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    places, (address, port, used_mpi) = probe(login, [*mpirun(), "-n", "2", *PYTHON], **outer)
    assert places == [(0, 2, 0, 2, name), (1, 2, 1, 2, name)]
    assert (address, used_mpi) == ("127.0.0.1", False)
    assert 20000 <= port < 29400


@pytest.mark.slow
def test_our_launcher_inside_mpirun_wins(login):
    inner = login.command("--num_gpus", 2, "probe.py")
    assert probe(login, [*mpich(), "-n", "1", *inner])[0] == [(n, 2, n, 2, "rankwise run") for n in (0, 1)]


@thorough
def test_mpirun_on_two_hosts_asks_mpi_for_the_address(login):
    if importlib.util.find_spec("mpi4py") is None:
        pytest.skip("mpi4py is not installed")
    command = [*mpich(), "-hosts", "beta,alpha", "-n", "2", *PYTHON]
    places, (address, _, used_mpi) = probe(login, command)
    assert places == [(n, 2, 0, 1, "MPICH") for n in (0, 1)]
    assert (address, used_mpi) == (ADDRESSES["beta"], True)


@thorough
def test_open_mpi_on_two_hosts_asks_its_own_library_and_refuses_another(login):
    mpich()  # the wheel's library is the one that mpi4py finds first
    command = [*open_mpi(), "--host", "beta,alpha", "-n", "2"]
    refused = execute(login, [*command, *PYTHON])
    assert "set MASTER_ADDR. MPI cannot tell it, since mpi4py loads MPICH" in refused.stderr
    places, (address, _, used_mpi) = probe(login, [*command, "-x", "MPI4PY_LIBMPI=libmpi.so.40", *PYTHON])
    assert (places, address, used_mpi) == (
        [(n, 2, 0, 1, "Open MPI") for n in (0, 1)],
        ADDRESSES["beta"],
        True,
    )


@pytest.mark.slow
def test_srun_a_bare_batch_script_and_mpirun_in_an_allocation(cluster, login):
    login.env |= cluster.slurm()
    places, (address, _, used_mpi) = probe(login, ["srun", "-N2", "-n3", *PYTHON])
    assert places == [(0, 3, 0, 2, "Slurm"), (1, 3, 1, 2, "Slurm"), (2, 3, 0, 1, "Slurm")]
    assert (address, used_mpi) == ("alpha", False)

    allocation = ["salloc", "--quiet", "-N2", "-n2", *mpich()]
    places, (address, _, used_mpi) = probe(login, [*allocation, *PYTHON])
    assert (places, address, used_mpi) == ([(n, 2, 0, 1, "MPICH") for n in (0, 1)], "alpha", False)
    backwards = execute(login, [*allocation, "-launcher", "ssh", "-hosts", "beta,alpha", "-n", "2", *PYTHON])
    assert "Rank 0 runs on beta, but the other ranks will look for it on alpha" in backwards.stderr

    execute(login, ["sbatch", "-N2", "-n4", "--output=batch", "--wrap", " ".join(PYTHON)])
    batch = login.folder / "batch"
    wait_until(lambda: batch.exists() and batch.read_text().endswith("\n"), "the batch job")
    assert json.loads(batch.read_text())[:5] == [0, 1, 0, 1, None]


@thorough
def test_init_distributed_needs_no_help_under_srun(cluster, login):
    done = execute(login, ["srun", "-N2", "-n2", *HELLO], **cluster.slurm())
    assert [line.rpartition(":")[2] for line in done.stdout.splitlines()] == [
        " the ranks' numbers add up to 1"
    ] * 2, done.stderr


@thorough
def test_a_job_starts_again_when_torchrun_restarts_it(shell):
    shell.write(
        "flaky.py",
        """
        import os, torch, rankwise.comm as dist
        dist.init_distributed()
        total = torch.ones(1)
        dist.all_reduce(total)
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if attempt == "0":
            os._exit(3)
        os.write(1, f"{attempt} {dist.get_world_rank_from_launcher()} {total.item()}\\n".encode())
        dist.destroy_process_group()
        """,
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    done = shell.finish(shell.spawn([*torchrun, f"--master-port={free_port()}", "flaky.py"]))
    assert sorted(done.stdout.splitlines()) == ["1 0 2.0", "1 1 2.0"], done.stderr
