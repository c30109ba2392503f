"""One rank of `rankwise bench`: times each size, and on rank 0 prints the rows as they come."""

import json
import socket
import sys
import time
from dataclasses import asdict, dataclass

import torch

from rankwise import _words, comm
from rankwise._errors import InputError, RankwiseError
from rankwise._stdout import divert_native_output
from rankwise.accelerator import AcceleratorError, get_accelerator
from rankwise.cli._bench_cases import DTYPE, Case, prepare
from rankwise.logging._model.operations import CODES, OPERATIONS

_COUNTS = [4**power for power in range(13)]  # 4 bytes to 64 MiB
_SECONDS_PER_SIZE = 0.1
_FEWEST_CALLS, _MOST_CALLS = 5, 2000
_COLUMNS = ("size", "count", "calls", "latency (us)", "algbw (Gb/s)", "busbw (Gb/s)", "busbw (GB/s)", "wrong")
_WIDTHS = (9, 10, 7, 14, 14, 14, 14, 7)


@dataclass(frozen=True)
class Row:
    """Bandwidth is in gigabits per second, as in the logger's summary."""

    bytes: int
    count: int
    calls: int
    latency_us: float
    algbw_gbps: float
    busbw_gbps: float
    wrong: int

    def cells(self) -> list[str]:
        figures = (self.algbw_gbps, self.busbw_gbps, self.busbw_gbps / 8)
        counts = [_words.size(self.bytes), str(self.count), str(self.calls), f"{self.latency_us:.1f}"]
        return [*counts, *(f"{figure:.3f}" for figure in figures), str(self.wrong)]


def measure(op: str, backend: str | None, *, as_json: bool) -> int:
    """Returns the exit status: 1 if any result was wrong."""
    divert_native_output()
    comm.init_distributed(backend, verbose=False)
    accelerator, size, is_root = get_accelerator(), comm.get_world_size(), comm.get_rank() == 0
    if op == "send" and size == 1:
        raise InputError("--op send needs at least 2 ranks, and this job has 1.")
    hosts: list[str] = [""] * size
    comm.all_gather_object(hosts, socket.gethostname())
    job = {"op": op, "backend": comm.get_backend(), "accelerator": accelerator.name, "ranks": size}
    job |= {"hosts": len(set(hosts)), "dtype": "float32"}
    if is_root and not as_json:
        print(
            ", ".join(f"{key} {value}" for key, value in job.items()), _line(_COLUMNS), sep="\n", flush=True
        )
    rows = []
    for count in _COUNTS[:1] if op == "barrier" else _COUNTS:
        case = prepare(op, count, accelerator.current_device_name())
        if case.count or op == "barrier":
            rows.append(_row(op, case, size))
            if is_root and not as_json:
                print(_line(rows[-1].cells()), flush=True)
    if is_root and as_json:
        print(json.dumps({"version": 1, **job, "results": [asdict(row) for row in rows]}), flush=True)
    wrong = sum(row.wrong for row in rows)
    if is_root and wrong:
        print(f"rankwise bench: {wrong} elements were wrong. Do not train over this link.", file=sys.stderr)
    comm.barrier()  # a rank that exits with 1 has the launcher stop the others, so rank 0 must print first
    comm.destroy_process_group()
    return int(wrong > 0)


def _row(op: str, case: Case, size: int) -> Row:
    case.call()
    wrong = sum(_from_all(case.wrong()))
    for output in case.outputs:
        output.zero_()  # any other value would overflow when summed in place repeatedly
    trial = max(_from_all(_nanoseconds(case, 3))) / 3
    calls = min(max(int(_SECONDS_PER_SIZE * 1e9 / max(trial, 1)), _FEWEST_CALLS), _MOST_CALLS)
    nanoseconds = max(_from_all(_nanoseconds(case, calls))) / calls
    nbytes, passes = case.count * DTYPE.itemsize, OPERATIONS[CODES[op.removeprefix("inference_")]].bus_passes
    algbw = 8 * nbytes / nanoseconds
    busbw = algbw * (passes * (size - 1) / size if passes else 1)
    return Row(nbytes, case.count, calls, nanoseconds / 1e3, algbw, busbw, wrong)


def _nanoseconds(case: Case, calls: int) -> int:
    accelerator = get_accelerator()
    accelerator.synchronize()
    comm.barrier()
    start = time.perf_counter_ns()
    for _ in range(calls):
        case.call()
    accelerator.mark_step()
    accelerator.synchronize()
    return time.perf_counter_ns() - start


def _from_all(value: int) -> list[int]:
    """Every rank's value. It is gathered, since checking a reduction must not rely on one."""
    device = get_accelerator().communication_device_name()
    values = torch.zeros(comm.get_world_size(), dtype=torch.int64).to(device)
    comm.all_gather_into_tensor(values, torch.tensor([value]).to(device))
    return values.cpu().tolist()


def _line(cells: list[str] | tuple[str, ...]) -> str:
    return "".join(cell.rjust(width) for cell, width in zip(cells, _WIDTHS, strict=True))


if __name__ == "__main__":
    try:
        sys.exit(measure(sys.argv[1], sys.argv[2], as_json=sys.argv[3] == "json"))
    except (RankwiseError, AcceleratorError) as error:
        sys.exit(f"rankwise bench: {error}")
