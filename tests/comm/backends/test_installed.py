"""Finding each backend's library, and saying what to do when it is absent."""

import sys
from importlib import metadata

import pytest

import rankwise.comm as dist
from rankwise._common.errors import SetupError
from rankwise.comm.backends import _installed


def install(folder, name):
    (record := folder / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    return metadata.PathDistribution(record)


@pytest.mark.parametrize(("intels_folder", "clashes"), [("site", True), ("another", False)])
def test_mpich_and_intel_mpi_clash_only_in_one_environment(tmp_path, monkeypatch, intels_folder, clashes):
    found = {
        "mpich": install(tmp_path / "site", "mpich"),
        "impi-rt": install(tmp_path / intels_folder, "impi-rt"),
    }
    monkeypatch.setattr(metadata, "distribution", found.__getitem__)
    assert ("pip uninstall mpich impi-rt" in (_installed.clash() or "")) == clashes


def test_missing_oneccl_is_an_error_with_the_install_command(tmp_path, monkeypatch):
    for prefix in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, prefix, str(tmp_path))
    monkeypatch.delenv("CCL_ROOT", raising=False)
    with pytest.raises(SetupError, match=r"pip install 'rankwise\[ccl\]'"):
        dist.init_distributed("ccl")
    assert not dist.is_initialized()


def test_an_mpi_that_does_not_load_is_reported_with_the_remedy(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/nowhere/libmpi.so")
    mpi = _installed.availability()[0]
    assert (mpi.name, mpi.available) == ("mpi", False)
    assert "pip install 'rankwise[mpich]'" in mpi.reason


def test_the_mpiexec_of_another_mpi_is_passed_over(tmp_path, monkeypatch):
    for name, banner in {"first": "HYDRA build details:", "second": "mpiexec (OpenRTE) 4.1.4"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "mpiexec").write_text(f"#!/bin/sh\necho '{banner}'\n")
        (tmp_path / name / "mpiexec").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second")
    assert (
        _installed.mpiexec(_installed.MpiLibrary("openmpi", "Open MPI v4", None))
        == tmp_path / "second/mpiexec"
    )
    with pytest.raises(SetupError, match="No mpiexec for Intel MPI"):
        _installed.mpiexec(_installed.MpiLibrary("impi", "Intel MPI", None))
