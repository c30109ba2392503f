"""Absent and dead peers, Ctrl-C, fork, restart and exit: an error or a clean end, never a hang."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.distributed import DistBackendError

import rankwise.comm as dist
from support import backend_jobs

NOT_MPI = ["shm", "ccl"]  # mpiexec ends the whole job when a rank dies


def impatient(group):
    group.set_timeout(timedelta(seconds=0.5))
    return group


def backward_alone(group, before=lambda: None):
    """DDP's backward pass on rank 0, which rank 1 never joins."""
    module = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), process_group=group)
    if dist.get_rank() == 0:
        loss = module(torch.ones(2)).sum()
        before()
        loss.backward()


CALLS = {
    "all_reduce": lambda group: dist.all_reduce(torch.ones(3), group=group),
    "all_to_all_single": lambda group: (
        dist.all_to_all_single(torch.ones(2), torch.ones(2), group=group, async_op=True).get_future().wait()
    ),
    "recv": lambda group: dist.recv(torch.ones(3), 1, group),
}


@pytest.mark.parametrize("op", CALLS)
def test_an_absent_peer_is_an_error_and_so_is_every_later_call(expendable, backend, op):
    def exercise():
        group = impatient(dist.new_group())
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=f"{op} failed on rank 0 .*timed out after 0.5 s") as first:
                CALLS[op](group)
            with pytest.raises(DistBackendError, match="cannot be used again"):
                dist.barrier(group)
            return str(first.value)
        return None

    message = expendable(backend, 2).run(exercise)[0]
    assert ("waiting for rank 1" in message) == (backend == "shm" or op == "recv")


def test_an_absent_peer_fails_ddps_backward_pass(expendable, backend):
    def exercise():
        group = dist.new_group()
        try:
            backward_alone(group, lambda: impatient(group))
        except RuntimeError as error:
            return str(error)

    assert "timed out after 0.5 s" in expendable(backend, 2).run(exercise)[0]


def test_a_monitored_barrier_names_who_is_absent(expendable, backend):
    def exercise():
        group = dist.new_group()
        if dist.get_rank() == 0:
            with pytest.raises(DistBackendError, match=r"ranks 1 and 2 did not pass it within 0\.2 s"):
                dist.monitored_barrier(group, timedelta(seconds=0.2), wait_all_ranks=True)

    expendable(backend, 3).run(exercise)


def test_a_barrier_heeds_a_time_out_of_its_own(expendable, backend):
    def exercise():
        group, options = dist.new_group(), torch.distributed.distributed_c10d.BarrierOptions()
        options.timeout = timedelta(seconds=0.2)
        if dist.get_rank() == 0:
            with pytest.raises(DistBackendError, match=r"barrier failed .* timed out after 0\.2 s"):
                group.barrier(options).wait()

    expendable(backend, 2).run(exercise)


def test_a_wait_that_gives_up_leaves_the_call_running(job, backend, tmp_path):
    def exercise():
        while dist.get_rank() == 1 and not (tmp_path / "gave up").exists():
            time.sleep(0.01)
        work = dist.all_reduce(data := torch.ones(1), async_op=True)
        if dist.get_rank() == 0:
            with pytest.raises(DistBackendError, match="had not ended"):
                work.wait(timedelta(milliseconds=20))
            (tmp_path / "gave up").touch()
        work.wait()
        return data.item()

    assert job(backend, 2).run(exercise) == [2, 2]


@pytest.mark.parametrize("backend", NOT_MPI)
@pytest.mark.parametrize("waiting_in", ["all_reduce", "backward", "recv"])
def test_a_killed_peer_is_named_long_before_the_time_out(expendable, backend, waiting_in):
    def kill(pid):
        os.kill(pid, signal.SIGKILL)

    def exercise(pids):
        module = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        loss = module(torch.ones(2)).sum()
        dist.barrier()
        if dist.get_rank() == 1:
            return threading.Timer(0.2, kill, [pids[1]]).start()
        with pytest.raises(RuntimeError, match="rank 1 died or left the group"):
            loss.backward() if waiting_in == "backward" else CALLS[waiting_in](None)
        return "named"

    ranks = expendable(backend, 3)
    assert ranks.run(exercise, ranks.run(os.getpid)) == ["named", None, "named"]  # the time-out is 30 minutes


def test_a_receive_that_nobody_waits_for_fails_alone_when_its_peer_leaves(expendable, backend):
    def exercise():
        group, data = dist.new_group(), torch.full((3,), float(dist.get_rank()))
        if dist.get_rank() == 0:
            dist.send(data, 1, group)
            group.abort()  # on ccl, destroying it would wait for rank 1
            return None
        unanswered = dist.irecv(torch.ones(1), 0, group, tag=9)
        delivered = dist.irecv(data, 0, group)
        while not unanswered.is_completed():
            time.sleep(0.01)
        delivered.wait()
        with pytest.raises(DistBackendError, match="rank 0 died or left the group"):
            unanswered.wait()
        return data.tolist()

    assert expendable(backend, 2).run(exercise) == [None, [0, 0, 0]]


@pytest.mark.parametrize("waiting_in", ["all_reduce", "recv", "backward"])
def test_ctrl_c_ends_a_wait(expendable, backend, waiting_in):
    def exercise():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group, press = dist.new_group(), threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start
        try:
            try:
                if waiting_in == "backward":
                    backward_alone(group, press)
                elif dist.get_rank() == 0:
                    press()
                    CALLS[waiting_in](group)
            finally:
                dist.destroy_process_group(group) if dist.get_rank() == 0 else None
        except KeyboardInterrupt:
            return "interrupted"

    assert expendable(backend, 2).run(exercise) == ["interrupted", None]


@pytest.mark.parametrize("world", ["gloo", "shm"])
def test_ctrl_c_ends_a_backward_pass_with_logging_on(fresh_ranks, tmp_path, world):
    """The log is opened before our backend's first group, or after it."""

    def exercise():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.init_distributed(world)
        dist.configure(enabled=True, log_dir=tmp_path)
        group = dist.new_group(backend="shm")
        press = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start
        try:
            try:
                backward_alone(group, press)
            finally:
                dist.destroy_process_group(group) if dist.get_rank() == 0 else None
        except KeyboardInterrupt:
            return "interrupted"

    assert fresh_ranks(2).run(exercise) == ["interrupted", None]


def test_a_rank_that_never_joins_is_named(fresh_ranks):
    def exercise():
        if os.environ["RANK"] == "0":
            with pytest.raises(DistBackendError, match=r"ranks 1 and 2 did not join the group within 0\.5 s"):
                dist.init_distributed("shm", timeout=timedelta(seconds=0.5))

    fresh_ranks(3).run(exercise)


def test_a_job_survives_restarts_and_a_fork_and_exits_with_calls_in_flight(backend, tmp_path):
    source = f"""
        import atexit, pathlib

        exiting = pathlib.Path(__file__).with_name("exiting")
        for _ in range(2):
            dist.all_reduce(torch.ones(3), group=dist.new_group(), async_op=True)
            dist.destroy_process_group()
            dist.init_distributed({backend!r})
        dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()

        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            except RuntimeError as error:
                sys.exit(7 if "forked child" in str(error) else 1)
            sys.exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        dist.irecv(torch.ones(1), 1 - rank, tag=9).is_completed()  # never sent
        data = torch.ones(500_000)
        if rank == 0:
            dist.all_reduce(data, async_op=True)
            dist.isend(torch.full((500_000,), 5.0), 1)
            atexit.register(exiting.touch)  # registered last, so it runs just before the backend's handler
        else:
            while not exiting.exists():
                time.sleep(0.01)
            dist.all_reduce(data)
            dist.recv(other := torch.zeros(500_000), 0)
            print("last values", data.unique().tolist(), other.unique().tolist())
    """
    statuses, output = backend_jobs.run_script(backend, 2, source, tmp_path)
    assert set(statuses) == {0}, output
    assert "last values [2.0] [5.0]" in output


@pytest.mark.parametrize("ending", ["raise ValueError('bad batch')", "sys.exit(3)"], ids=["raises", "exits"])
@pytest.mark.slow
def test_one_ranks_end_ends_a_job_that_waits_for_it(backend, tmp_path, ending):
    source = f"""
        dist.barrier()
        if rank == 1:
            {ending}
        dist.all_reduce(torch.ones(3))
    """
    statuses, output = backend_jobs.run_script(backend, 2, source, tmp_path)
    if backend == "mpi":
        assert statuses != [0]
    else:
        assert statuses == [1, 3 if "exit" in ending else 1], output
    assert ("ValueError: bad batch" if "raise" in ending else "rank 1 died or left the group") in output
