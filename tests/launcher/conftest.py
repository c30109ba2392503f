import contextlib

import pytest

from support.launcher import Shell


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture
def login(cluster, tmp_path):
    """A shell on the login node, with a hostfile `hosts` that gives alpha 1 slot and beta 2."""
    with contextlib.closing(Shell(tmp_path, cluster.enter("head"))) as shell:
        shell.write("hosts", "alpha slots=1\nbeta slots=2\n")
        shell.env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        shell.env["OMPI_MCA_odls_base_sigkill_timeout"] = "0"  # or mpirun sleeps for seconds as it ends a job
        yield shell
