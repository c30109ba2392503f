"""Real processes that form a job and run whatever function a test sends them."""

import contextlib
import gc
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle

from rankwise._common.addresses import free_port

# Ranks are forked from a server that has already paid for these imports. `rankwise.comm` is not among
# them, since importing it reads the rank's environment.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "cloudpickle",
        "pytest",
        "hypothesis",
        "rich.console",
        "rich.table",
        "rankwise.logging._model.config",
        "rankwise.logging._storage.reader",
        "rankwise.logging._analysis.pipeline",
    ]
)


def _serve(pipe, env):
    os.environ.update(env)
    import torch

    torch.set_num_threads(1)
    gc.freeze()  # or a full collection would stop the rank for a third of a second, at any point of a test
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args = cloudpickle.loads(request)
            reply = cloudpickle.dumps((True, function(*args)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    """`size` processes with a launcher's variables set. Nothing is started in them."""

    def __init__(self, size, env=None):
        self.size = size
        self.pipes, self.processes = [], []
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
        shared |= {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        for rank in range(size):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank} | (env or {})
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, {k: str(v) for k, v in own.items()}))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def send(self, function, *args):
        """Start `function(*args)` on every rank, without waiting for it."""
        for value in (function, *args):
            module = sys.modules.get(getattr(value, "__module__", None))
            if module is not None and module.__name__.rpartition(".")[2].startswith(("test_", "conftest")):
                cloudpickle.register_pickle_by_value(module)  # a rank cannot import a test module by name
        request = cloudpickle.dumps((function, args))
        for pipe in self.pipes:
            pipe.send_bytes(request)

    def run(self, function, *args, timeout=90):
        """`function(*args)` on every rank: the results in rank order. A failure or time-out ends the job."""
        self.send(function, *args)
        results, deadline = {}, time.monotonic() + timeout
        try:
            while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in results]:
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"ranks {[self.pipes.index(p) for p in waiting]} did not finish in {timeout} s"
                rank = self.pipes.index(ready[0])
                try:
                    succeeded, results[rank] = cloudpickle.loads(ready[0].recv_bytes())
                except (EOFError, ConnectionError):
                    raise AssertionError(f"rank {rank} exited") from None
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    @property
    def alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            with contextlib.suppress(OSError):
                pipe.close()
