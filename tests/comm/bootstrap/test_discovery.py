"""Reading each launcher's variables. The launcher's tests run the launchers themselves."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise._common.errors import RankwiseError
from rankwise.comm._bootstrap import discovery
from rankwise.comm._bootstrap.discovery import Placement, describe, discover, find_master
from rankwise.comm._bootstrap.launchers import LAUNCHERS

# Each of these is rank 5 of 8, the second of 4 on its host.
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=x"
OPEN_MPI, MVAPICH, JSRUN = (
    f"{prefix}_RANK=5 {prefix}_SIZE=8 {prefix}_LOCAL_RANK=1 {prefix}_LOCAL_SIZE=4"
    for prefix in ("OMPI_COMM_WORLD", "MV2_COMM_WORLD", "JSM_NAMESPACE")
)
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
PALS = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4"
SBATCH = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=job[08-11].invalid"
SRUN = (
    f"{SBATCH} SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),4 SLURM_STEP_NODELIST=node[007,010-011]"
)
SRUN_PER_NODE = (
    f"{SRUN} SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x3)"
)
ONE_TASK = f"{SRUN_PER_NODE} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
SAGEMAKER = 'SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2'
GAUDI = "HABANA_PROFILE=profile_api_light MASTER_ADDR=localhost MASTER_PORT=12345 WORLD_SIZE=1"


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def master(text, **options):
    return find_master(discover(variables(text)), variables(text), **options)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TORCHRUN, "torchrun"),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1", "deepspeed"),
        (OPEN_MPI, "Open MPI"),
        (HYDRA, "MPICH"),
        (f"{HYDRA} I_MPI_HYDRA_UUID=1", "Intel MPI"),
        (MVAPICH, "MVAPICH"),
        (f"{PALS} PMI_SIZE=8 PMI_RANK=5", "Cray PALS"),
        (f"{PALS} WORLD_SIZE=8", "Cray PALS"),
        (SRUN, "Slurm"),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", "Slurm"),
        (JSRUN, "LSF"),
        (f"{SRUN_PER_NODE} {TORCHRUN}", "torchrun"),
        (f"{SRUN_PER_NODE} {HYDRA}", "MPICH"),
        (f"{SAGEMAKER} {OPEN_MPI}", "Open MPI"),
        (f"{SRUN} RANK=5 WORLD_SIZE=8", "Slurm"),
        (f"{SRUN} RANK=0", "Slurm"),
        (f"{SRUN} {GAUDI}", "Slurm"),
        (f"{SRUN} {GAUDI} RANK=5", "Slurm"),
        (f"{OPEN_MPI} {GAUDI} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "Open MPI"),
    ],
)
def test_the_innermost_launcher_gives_the_place(text, name):
    assert discover(variables(text)) == Placement(5, 8, 1, 4, name)


@pytest.mark.parametrize(
    "text", ["", SBATCH, f"{SRUN} SLURM_STEP_ID=4294967290", GAUDI, "RANK=-1 LOCAL_RANK=-1 WORLD_SIZE="]
)
def test_without_peers_a_process_is_a_job_of_one(text):
    assert discover(variables(text)) == Placement(0, 1, 0, 1, None)
    assert master(text) == ("127.0.0.1", 29500)


def test_sagemaker_alone_starts_one_rank_on_each_host():
    for text in (SAGEMAKER, "SM_CURRENT_HOST_RANK=1 SM_HOST_COUNT=2"):
        assert discover(variables(text)) == Placement(1, 2, 0, 1, "SageMaker")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2", (1, 2, 1)),
        (f"{ONE_TASK} NODE_RANK=0 LOCAL_RANK=0 WORLD_SIZE=2", (0, 2, 0)),
        (f"{ONE_TASK} NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2", (1, 2, 1)),
        (f"{SRUN_PER_NODE} SLURM_STEP_NUM_NODES=2 NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", (5, 8, 1)),
        ("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (5, 8, 1)),
        # A job script that exports Slurm's own numbers under these names.
        (f"{SRUN} NODE_RANK=2 LOCAL_RANK=1 WORLD_SIZE=8", (5, 8, 1)),
    ],
)
def test_lightnings_children_are_ranks_of_one_job(text, place, caplog):
    found = discover(variables(text))
    assert ((found.rank, found.world_size, found.local_rank), caplog.text) == (place, "")


@pytest.mark.parametrize(
    ("text", "rank", "ignored"),
    [
        (f"{SRUN} WORLD_SIZE=3", 5, "WORLD_SIZE=3"),
        (f"{SRUN} WORLD_SIZE=16", 5, "WORLD_SIZE=16"),
        (f"{OPEN_MPI} LOCAL_RANK=0", 5, "LOCAL_RANK=0"),
        (f"{SRUN} RANK=2", 5, "RANK=2"),
        (f"{SRUN} RANK=0 WORLD_SIZE=1", 0, "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8"),
        (f"{SRUN} RANK=0 WORLD_SIZE=8 LOCAL_RANK=0", 0, "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8"),
        # One launcher inside another is no contradiction.
        (f"{SRUN_PER_NODE} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", 5, None),
        (f"{SRUN} RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=x", 0, None),
    ],
)
def test_a_variable_that_is_overruled_is_named_once(text, rank, ignored, caplog):
    discovery._warn_once.cache_clear()
    assert [discover(variables(text)).rank for _ in range(2)] == [rank, rank]
    assert [line.partition(",")[0] for line in caplog.messages] == [f"rankwise: ignoring {ignored}"] * bool(
        ignored
    )


def test_a_master_on_loopback_implies_the_local_rank():
    found = discover(variables("RANK=2 WORLD_SIZE=3 MASTER_ADDR=localhost"))
    assert (found.local_rank, found.local_size) == (2, 3)


def test_mpi_is_passed_over_on_request_but_not_in_silence(caplog):
    assert discover(variables(f"{SRUN_PER_NODE} {HYDRA}"), use_mpi=False) == Placement(0, 1, 0, 1, None)
    assert "the ranks that MPICH gave out are ignored" in caplog.text
    assert discover(variables(SRUN), use_mpi=False).rank == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("WORLD_SIZE=abc", "WORLD_SIZE='abc' must be a whole number, 1 or more, or be unset."),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE='0' must be a whole number, 1 or more"),
        ("RANK=1.0 WORLD_SIZE=2", "RANK='1.0' must be a whole number"),
        ("WORLD_SIZE=4", "set RANK too"),
        (f"{ONE_TASK} WORLD_SIZE=2", "Found WORLD_SIZE=2 without RANK, but Slurm gives rank 0 of 1"),
        (f"{SRUN_PER_NODE} WORLD_SIZE=8 LOCAL_RANK=3", "set RANK too"),
        (f"{ONE_TASK} NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4", "nothing gives the rank: set RANK."),
        ("RANK=1", "set WORLD_SIZE."),
        (f"{SBATCH} SLURM_PROCID=5", "pass on SLURM_STEP_ID and SLURM_STEP_NUM_TASKS too"),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=", "pass on SLURM_STEP_NUM_TASKS too"),
        (PALS, "set WORLD_SIZE."),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be below WORLD_SIZE=2"),
        (f"{TORCHRUN} LOCAL_RANK=4", "LOCAL_RANK=4 must be below LOCAL_WORLD_SIZE=4"),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=9", "LOCAL_WORLD_SIZE=9 cannot be above WORLD_SIZE=8"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=node1", "set LOCAL_RANK"),
        (TORCHRUN, "set MASTER_ADDR."),
        (OPEN_MPI, "set MASTER_ADDR, or `pip install 'rankwise[mpi]'`"),
        (f"{TORCHRUN} MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=70000 must be a port"),
        (f"{SRUN} SLURM_STEP_NODELIST=n[1-", "SLURM_STEP_NODELIST cannot be read, so set MASTER_ADDR"),
        (f"{SRUN} SLURM_NODEID=3", "SLURM_STEP_TASKS_PER_NODE='2(x2),4' must be counts"),
        (f"{JSRUN} LSB_DJOB_RANKFILE=/absent", "LSB_DJOB_RANKFILE='/absent' cannot be read"),
        ("SM_CURRENT_HOST=a SM_HOSTS=a,b", "SM_HOSTS='a,b' must be a JSON list"),
    ],
)
def test_a_bad_or_missing_fact_is_one_sentence_that_names_the_variable(monkeypatch, text, message):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RankwiseError) as error:
        master(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "address", "port"),
    [
        (f"{SRUN} MASTER_ADDR=mine MASTER_PORT=5", "mine", 5),
        (f"{SRUN} MASTER_PORT=5", "node007", 5),
        (f"{SBATCH} {HYDRA}", "job08.invalid", 29500),
        (f"{SRUN_PER_NODE} {HYDRA}", "job08.invalid", 29500),
        (f"{JSRUN} LSB_DJOB_RANKFILE=FILE", "second", 29500),
        (f"{PALS} PMI_SIZE=8 PBS_NODEFILE=FILE", "first", 29500),
        (f"{OPEN_MPI} AZ_BATCH_MASTER_NODE=10.0.0.4:6000", "10.0.0.4", 29500),
        (f"{OPEN_MPI} AZ_BATCHAI_MPI_MASTER_NODE=10.0.0.5", "10.0.0.5", 29500),
        (f"{OPEN_MPI} SM_MASTER_ADDR=algo-1 SM_MASTER_PORT=7777", "algo-1", 7777),
        (SAGEMAKER, "algo-1", 29500),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=8", "127.0.0.1", 29500),
        (f"{SBATCH} {HYDRA} {GAUDI}", "job08.invalid", 29500),
        (f"{SBATCH} {HYDRA} {GAUDI} MASTER_PORT=5", "job08.invalid", 5),
        (f"{SBATCH} {HYDRA} MASTER_ADDR=localhost MASTER_PORT=12345", "job08.invalid", 29500),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=12345", "localhost", 12345),
        # Two steps that RANK joins into one job must not each derive a port.
        (f"{SRUN_PER_NODE} {TORCHRUN} MASTER_ADDR=mine", "mine", 29500),
    ],
)
def test_the_master_is_found_without_mpi4py(monkeypatch, tmp_path, text, address, port):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    (tmp_path / "hosts").write_text("first\nsecond\nsecond\nthird\n")
    assert master(text.replace("=FILE", f"={tmp_path}/hosts")) == (address, port)


def test_a_jobs_ranks_derive_one_port_and_other_jobs_another():
    port = master(SRUN)[1]
    assert master(f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0")[1] == port
    assert len({port, master(f"{SRUN} SLURM_JOB_ID=78")[1], master(f"{SRUN} SLURM_STEP_ID=1")[1]}) == 3
    assert master(SRUN, default_port=1234)[1] == 1234


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("RANK=2 WORLD_SIZE=3 MASTER_ADDR=node1 LOCAL_RANK=", [2, 3, None]),
        ("RANK=2 WORLD_SIZE=3 MASTER_ADDR=node1 LOCAL_RANK=1", [2, 3, 1]),
        ("RANK=0 PMI_RANK=5 PMI_SIZE=8", [5, 8, None]),
        (PALS, [5, None, 1]),
        ("RANK=2", [2, None, None]),
        ("WORLD_SIZE=3", [None, 3, None]),
        ("LOCAL_RANK=3", [0, 1, 3]),
        (f"{ONE_TASK} WORLD_SIZE=2", [None, None, None]),
    ],
)
def test_the_public_functions_need_only_their_own_fact(monkeypatch, text, facts):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)
    for name, fact in zip(("world_rank", "world_size", "local_rank"), facts, strict=True):
        function = getattr(discovery, f"get_{name}_from_launcher")
        if fact is None:
            with pytest.raises(RankwiseError):
                function()
        else:
            assert function() == fact


def test_describe_lists_what_is_set_even_if_it_is_wrong():
    assert describe(variables("WORLD_SIZE=abc MASTER_ADDR=a HOME=/")) == variables(
        "WORLD_SIZE=abc MASTER_ADDR=a"
    )


NAMES = sorted(
    {name for launcher in LAUNCHERS for name in launcher.variables}
    | variables(f"{SRUN} {SAGEMAKER} {GAUDI} NODE_RANK=0").keys()
)


@given(
    st.dictionaries(
        st.sampled_from(NAMES), st.sampled_from(["0", "1", "2", "2", "4", "-1", "", "x"]), max_size=12
    )
)
def test_any_variables_give_a_possible_place_or_a_clear_error(environ):
    try:
        found = discover(environ)
    except RankwiseError as error:
        assert any(name in str(error) for name in NAMES)  # noqa: PT017
    else:
        assert 0 <= found.rank < found.world_size
        assert found.local_size is None or found.local_size <= found.world_size
