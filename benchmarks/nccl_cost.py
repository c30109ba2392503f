"""The host's time for one NCCL all-reduce with logging off and on, beside DeepSpeed where it is installed.

    PYTHONPATH=tests python -m support.fake_cuda python benchmarks/nccl_cost.py

The device is kept busy while the calls are issued, as in training. "Issuing" is the time of the loop that
makes the calls. "In all" adds the reading of their events, which is normally the background thread's work.
"""

import importlib.util
import statistics
import tempfile
import time

import torch
import torch.distributed

import rankwise.comm

ROUNDS, CALLS = 31, 200
BUSY = 5 * 10**7


def microseconds(all_reduce, tensor, asynchronous):
    torch.cuda._sleep(BUSY)
    began = time.perf_counter()
    for _ in range(CALLS):
        if handle := all_reduce(tensor, async_op=asynchronous):
            handle.wait()
    return (time.perf_counter() - began) / CALLS * 1e6


def reading_microseconds():
    """The lock keeps the background thread from doing it first."""
    with rankwise.comm._session.logger.tracker.devices[0]._polling:
        torch.cuda.synchronize()
    began = time.perf_counter()
    rankwise.comm.has_comm_data()
    return (time.perf_counter() - began) / CALLS * 1e6


def measure(asynchronous, peer, log_dir):
    tensor, samples = torch.ones(4, device="cuda"), {}

    def sample(name, all_reduce):
        microseconds(all_reduce, tensor, asynchronous)  # warmup
        torch.cuda.synchronize()
        rankwise.comm.has_comm_data()
        samples.setdefault(name, []).append(microseconds(all_reduce, tensor, asynchronous))

    for _ in range(ROUNDS):
        sample("logging off", torch.distributed.all_reduce)
        torch.cuda.synchronize()
        rankwise.comm.configure(enabled=True, log_dir=log_dir)
        sample("rankwise, issuing", torch.distributed.all_reduce)
        samples.setdefault("rankwise, in all", []).append(
            samples["rankwise, issuing"][-1] + reading_microseconds()
        )
        rankwise.comm.configure(enabled=False)
        if peer:
            peer.configure(enabled=True)
            sample("DeepSpeed", peer.all_reduce)
            peer.configure(enabled=False)
            torch.cuda.synchronize()
    return {name: statistics.median(values) for name, values in samples.items()}


def main():
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    peer = importlib.import_module("deepspeed.comm") if importlib.util.find_spec("deepspeed") else None
    if peer:
        peer.init_distributed()
    with tempfile.TemporaryDirectory() as log_dir:
        for asynchronous in (False, True):
            print("Asynchronous, with its wait" if asynchronous else "Blocking")
            medians = measure(asynchronous, peer, log_dir)
            for name, value in medians.items():
                print(f"  {name:<20}{value:8.1f} µs {value / medians['logging off']:6.2f} times")
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
