"""The functions that training loops call, in processor time beside DeepSpeed's, which must be installed.

It tries every public method of the accelerator and every query of the comm layer that both have.
"""

import contextlib
import inspect
import io
import os
import time
import timeit

ROUNDS, ROUND_SECONDS = 7, 0.005
ARGUMENTS = {
    "pin_memory": "tensor",
    "is_pinned": "tensor",
    "on_accelerator": "tensor",
    "manual_seed": "0",
    "manual_seed_all": "0",
    "set_device": "0",
    "set_rng_state": "state",
    "default_generator": "0",
    "stream": "None",
    "lazy_call": "int",
    "set_compile_backend": "'eager'",
    "set_visible_devices_envs": "{}, [0]",
    "get_global_rank": "group, 0",
    "get_all_ranks_from_group": "group",
    "log_summary": "",
}
QUERIES = ("get_", "is_", "has_", "log_summary")


def statements(owner, names):
    """Those that need no argument, or only one that is listed."""
    for name in names:
        if callable(method := getattr(owner, name, None)) and not inspect.isclass(method):
            yield f"{name}({ARGUMENTS.get(name, '')})"


def microseconds(statement, owners, names):
    """None if either side cannot run it."""
    timers = [
        timeit.Timer(statement, timer=time.thread_time, globals=names | {"it": owner}) for owner in owners
    ]
    try:
        counts = [max(int(ROUND_SECONDS / max(min(timer.repeat(2, 3)) / 3, 1e-7)), 1) for timer in timers]
    except Exception:
        return None
    rounds = [[t.timeit(n) / n * 1e6 for t, n in zip(timers, counts, strict=True)] for _ in range(ROUNDS)]
    return [min(own) for own in zip(*rounds, strict=True)]


def main():
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1")
    import deepspeed.accelerator
    import deepspeed.comm
    import torch

    import rankwise.accelerator
    import rankwise.comm

    rankwise.comm.init_distributed(verbose=False)
    deepspeed.comm.init_distributed("gloo", verbose=False)
    comms = deepspeed.comm, rankwise.comm
    accelerators = deepspeed.accelerator.get_accelerator(), rankwise.accelerator.get_accelerator()
    for comm in comms:
        comm.configure(enabled=True, prof_all=True)
    for step in range(1000):  # each logger gets these calls, in ten rows
        deepspeed.comm.all_reduce(torch.ones(1 + step % 10))
    group = rankwise.comm.new_group([0])  # DeepSpeed never ends its list of the world group's ranks
    names = {"tensor": torch.ones(4), "state": torch.get_rng_state(), "group": group}
    methods = [name for name in dir(accelerators[1]) if not name.startswith(("_", "range_"))]
    cases = [(f"it.{own}", accelerators) for own in statements(accelerators[1], methods)]
    cases.append(("it.range_push('a'); it.range_pop()", accelerators))
    queries = [name for name in rankwise.comm.__all__ if name.startswith(QUERIES)]
    cases += [(f"it.{own}", comms) for own in statements(rankwise.comm, queries)]
    with contextlib.redirect_stdout(io.StringIO()):
        rows = {statement: microseconds(statement, owners, names) for statement, owners in cases}
    print(f"{'Microseconds':<44}{'DeepSpeed':>10}{'rankwise':>10}{'Ratio':>8}")
    found = [(statement.replace("it.", ""), *times) for statement, times in rows.items() if times]
    for statement, theirs, ours in sorted(found, key=lambda row: -row[2] / row[1]):
        print(f"{statement:<44}{theirs:10.2f}{ours:10.2f}{ours / theirs:8.2f}")


if __name__ == "__main__":
    main()
