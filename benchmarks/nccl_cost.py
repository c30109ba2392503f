"""The host's time for one NCCL all-reduce with logging off and on, beside DeepSpeed where it is installed.

    PYTHONPATH=tests python -m support.fake_cuda python benchmarks/nccl_cost.py

Each figure is an average over a long run, in which the device is kept busy as in training. "Issuing" is the
processor time of the loop that makes the calls. "In all" adds that of the logger's threads, which read the
events and write the log. Set RANKWISE_TIME_ALL_CALLS=1 to see what timing every call costs.
"""

import importlib.util
import statistics
import sys
import tempfile
import threading
import time

import torch
import torch.distributed

import rankwise.comm

ROUNDS, STEPS, CALLS = 5, 100, 200
BUSY = 10**7


def background_seconds():
    """`threading.enumerate()` does not list the logger's threads."""
    threads = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)


def microseconds(all_reduce, tensor, asynchronous, steps=STEPS):
    """For each call: issuing it, and in all."""
    issuing, background = 0, background_seconds()
    for _ in range(steps):
        torch.cuda._sleep(BUSY)
        began = time.thread_time()
        for _ in range(CALLS):
            if handle := all_reduce(tensor, async_op=asynchronous):
                handle.wait()
        issuing += time.thread_time() - began
        torch.cuda.synchronize()
    time.sleep(1)  # the threads finish their work on these calls
    return [own / steps / CALLS * 1e6 for own in (issuing, issuing + background_seconds() - background)]


def measure(asynchronous, peer, log_dir):
    tensor, samples = torch.ones(4, device="cuda"), {}

    def sample(name, all_reduce, steps=STEPS):
        microseconds(all_reduce, tensor, asynchronous, steps // 10)  # warmup
        samples.setdefault(name, []).append(microseconds(all_reduce, tensor, asynchronous, steps))

    for _ in range(ROUNDS):
        sample("logging off", torch.distributed.all_reduce)
        rankwise.comm.configure(enabled=True, log_dir=log_dir)
        sample("rankwise", torch.distributed.all_reduce)
        rankwise.comm.configure(enabled=False)
        if peer:
            peer.configure(enabled=True)
            sample("DeepSpeed", peer.all_reduce, STEPS // 10)
            peer.configure(enabled=False)
    return {name: list(map(statistics.median, zip(*own, strict=True))) for name, own in samples.items()}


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
            bare = medians["logging off"][0]
            for name, (issuing, in_all) in medians.items():
                print(
                    f"  {name:<12} issuing {issuing:6.1f} µs ({issuing / bare:5.2f} times),"
                    f" in all {in_all:6.1f} µs ({in_all / bare:5.2f} times)"
                )
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
