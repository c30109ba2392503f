"""What the accelerator layer costs: the time to import it, and what `rankwise.comm` adds to a call.

Run it in an environment that also has deepspeed to see that beside it.
"""

import statistics
import subprocess
import sys
import timeit
from importlib.util import find_spec

IMPORTS = {
    "torch": "import torch",
    "rankwise": "from rankwise.accelerator import get_accelerator",
    "deepspeed": "from deepspeed.accelerator import get_accelerator",
}
INTERPRETERS = 5
CALLS, ROUNDS = 2000, 40


def import_seconds(statement: str) -> float:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def imports() -> None:
    present = {name: statement for name, statement in IMPORTS.items() if find_spec(name)}
    rounds = [[import_seconds(statement) for statement in present.values()] for _ in range(INTERPRETERS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for statement, seconds in zip(present.values(), medians, strict=True):
        print(f"{statement:<52}{seconds * 1e3:8.1f} ms  {seconds / medians[0]:6.3f} x torch")


def calls() -> None:
    """Over torch's `fake` backend, which moves nothing, so that only the way to the backend is timed."""
    import torch
    import torch.distributed as plain
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import rankwise.comm as ours

    plain.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    names = {"floats": torch.ones(4), "integers": torch.ones(4, dtype=torch.int64)}
    names |= {"AVG": plain.ReduceOp.AVG, "parts": [torch.ones(4), torch.ones(4)]}
    for call in (
        "all_reduce(floats)",
        "all_reduce(integers)",
        "all_reduce(floats, AVG)",
        "all_gather(parts, floats)",
        "broadcast(floats, 0)",
        "broadcast(integers, 0)",
        "send(floats, 1)",
    ):
        timers = [timeit.Timer(f"dist.{call}", globals=names | {"dist": dist}) for dist in (plain, ours)]
        rounds = [[timer.timeit(CALLS) / CALLS * 1e6 for timer in timers] for _ in range(ROUNDS)]
        theirs, mine = map(min, zip(*rounds, strict=True))
        print(f"{call:<28}torch {theirs:5.2f} us  rankwise {mine:5.2f} us  added {mine - theirs:5.2f} us")


if __name__ == "__main__":
    parts = {"imports": imports, "calls": calls}
    for part in sys.argv[1:] or parts:
        parts[part]()
