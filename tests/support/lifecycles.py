"""Ways for a job of two ranks to exit, tear down, fork and compile, and a server that runs them.

The server loads torch once and forks the ranks. Unlike multiprocessing's children, they then leave through
Python's whole shutdown, which is where several of these go wrong.
"""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

from rankwise._common.addresses import free_port
from rankwise._common.process import wait_until_asleep

_SECONDS = 60
STATUSES = {}
"""Rank 0's exit status in each program."""
_kept = []


def ends_with(status):
    return lambda program: STATUSES.update({program.__name__: status}) or program


def _rank_1_stays_away():
    if dist.get_rank():
        time.sleep(2 * _SECONDS)


def _late_all_reduce(device, group=None):
    time.sleep(0.5 * dist.get_rank())
    return dist.all_reduce(torch.ones(4, device=device), group=group, async_op=True)


def _after_an_fsdp_step(device):
    model = fully_shard(torch.nn.Linear(4, 4, device=device))
    model(torch.ones(4, device=device)).sum().backward()
    dist.all_reduce(torch.ones(4, device=device))  # NCCL's first one blocks the host until its peers come
    _rank_1_stays_away()
    _kept.append(dist.all_reduce(torch.ones(4, device=device), async_op=True))


@ends_with(3)
def exits_with_a_call_that_never_ends(device):
    _after_an_fsdp_step(device)
    sys.exit(3)


@ends_with(1)
def raises_with_a_call_that_never_ends(device):
    _after_an_fsdp_step(device)
    raise ValueError("bad batch")


@ends_with(-signal.SIGINT)
def is_interrupted_with_a_call_that_never_ends(device):
    _after_an_fsdp_step(device)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    signal.raise_signal(signal.SIGINT)


@ends_with(0)
def returns_with_a_call_in_flight(device):
    _kept.append(_late_all_reduce(device))


@ends_with(0)
def destroys_the_world_with_a_call_in_flight(device):
    _kept.append(_late_all_reduce(device))
    dist.destroy_process_group()


@ends_with(0)
def frees_a_group_with_a_call_in_flight(device):
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(4, 4, device=device), process_group=group)
    model(torch.ones(4, device=device)).sum().backward()
    wait_until_asleep("pt_gloo_runloop", _SECONDS)  # or torch 2.13 can deadlock below, with logging off too
    _kept.append(_late_all_reduce(device, group))
    dist.destroy_process_group(group)
    del group, model
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


@ends_with(0)
def ends_in_another_thread_after_the_main_one(device):
    def work():
        time.sleep(0.2)
        _late_all_reduce(device).wait()
        print("waited")
        dist.destroy_process_group()

    threading.Thread(target=work).start()


@ends_with(0)
def forks_with_a_call_in_flight(device):
    handle = _late_all_reduce(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        child = os.fork()
    if not child:
        gc.collect()
        os._exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    handle.wait()
    dist.destroy_process_group()


def _exchange(tensor):
    (dist.isend if dist.get_rank() else dist.irecv)(tensor, 1 - dist.get_rank()).wait()
    return tensor


def _reduce(tensor):
    handle = dist.all_reduce(tensor, async_op=True)
    handle.is_completed()
    handle.get_future().wait()
    handle.wait()
    return tensor


def _print_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        print(function(*args))
    print([str(warning.message) for warning in caught])


@ends_with(0)
def compiles_functions_that_wait(device):
    for function in (_exchange, _reduce):
        compiled = torch.compile(function, backend="eager")
        _print_warnings(lambda: compiled(torch.ones(2).to(device)).tolist())  # noqa: B023
    dist.destroy_process_group()


@ends_with(0)
def traces_with_symbolic_sizes(device):
    def function(tensor):
        dist.all_reduce(tensor)
        dist.all_gather([torch.empty_like(tensor) for _ in range(2)], tensor)
        return tensor

    for mode in ("fake", "symbolic"):
        traced = make_fx(function, tracing_mode=mode)
        _print_warnings(lambda: len(traced(torch.ones(3, device=device)).graph.nodes))  # noqa: B023
    dist.destroy_process_group()


class Server:
    def __init__(self, device):
        command = [sys.executable, __file__, device]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, program, log_dir=""):
        """Rank 0's exit status, or "hung"; its standard output; and its standard error."""
        print(json.dumps([program, str(log_dir)]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def compare(self, program, log_dir):
        plain, logged = self.run(program), self.run(program, log_dir)
        assert plain[0] == STATUSES[program], plain[2]
        assert logged[:2] == plain[:2], logged[2]
        assert "rankwise" not in logged[2]
        assert any(log_dir.glob("*/rank0.json"))

    def close(self):
        self._process.communicate(timeout=2 * _SECONDS)


def _be_rank(rank, port, folder, device, program, log_dir):
    for descriptor in (1, 2):
        os.dup2(os.open(f"{folder}/{rank}.{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANKWISE_LOG_DIR=log_dir, GLOO_SOCKET_IFNAME="lo")
    if log_dir:
        import rankwise.comm  # noqa: F401
    if device == "cuda":
        import cuda_jobs

        cuda_jobs.start()
    else:
        dist.init_process_group("gloo")
    globals()[program](device if device == "cpu" else f"cuda:{torch.cuda.current_device()}")


def _status_of(pid):
    deadline = time.monotonic() + _SECONDS
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            return "hung"
        time.sleep(0.02)
    return os.waitstatus_to_exitcode(ended[1])


def _serve(device):
    import torch._dynamo

    torch.set_num_threads(1)
    gc.freeze()  # which makes each rank's shutdown quick
    for line in sys.stdin:
        folder, port, pids = tempfile.mkdtemp(), free_port(), []
        for rank in range(2):
            if not (pid := os.fork()):
                return _be_rank(rank, port, folder, device, *json.loads(line))
            pids.append(pid)
        status = _status_of(pids[0])
        for pid in pids[status != "hung" :]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        output = [Path(f"{folder}/0.{descriptor}").read_text() for descriptor in (1, 2)]
        print(json.dumps([status, *output]), flush=True)
        shutil.rmtree(folder)
    return None


if __name__ == "__main__":
    _serve(sys.argv[1])
