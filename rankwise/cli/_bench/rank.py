"""One rank of `rankwise bench`: joins the job, times each size, and on rank 0 prints the rows."""

import argparse
import json
import socket
import sys
import time
from dataclasses import asdict, dataclass

import torch

from rankwise import comm
from rankwise._common import words
from rankwise._common.errors import InputError, RankwiseError
from rankwise._common.stdout import divert_native_output
from rankwise.accelerator import AcceleratorError, get_accelerator
from rankwise.cli._bench.cases import DTYPE, Case, prepare
from rankwise.cli._bench.health import check_health
from rankwise.cli._bench.options import parse
from rankwise.cli._ranks import require_usable
from rankwise.logging._model.operations import CODES, OPERATIONS

_MIN_BYTES, _MAX_BYTES = 4, 64 << 20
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
        counts = [words.size(self.bytes), str(self.count), str(self.calls), f"{self.latency_us:.1f}"]
        return [*counts, *(f"{figure:.3f}" for figure in figures), str(self.wrong)]


def run(options: argparse.Namespace) -> int:
    """Returns the exit status: 1 if any result was wrong, and 3 if a rank is slow."""
    divert_native_output()
    if options.backend is not None:
        require_usable(options.backend)
    comm.init_distributed(options.backend, verbose=False)
    accelerator, size = get_accelerator(), comm.get_world_size()
    largest = max(options.min_bytes or 0, options.max_bytes or 0)
    if largest and 3 * largest > (memory := accelerator.total_memory()):
        raise InputError(
            f"A size of {words.size(largest)} needs three times as much memory, and the device has "
            f"{words.size(memory)}: lower --max-bytes."
        )
    hosts: list[str] = [""] * size
    comm.all_gather_object(hosts, socket.gethostname())
    job = {"backend": comm.get_backend(), "accelerator": accelerator.name, "ranks": size}
    job |= {"hosts": len(set(hosts))}
    if options.health:
        status = check_health(options, job, hosts)
    else:
        status = _sweep(options, {"op": options.op, **job, "dtype": "float32"})
    comm.barrier()  # the launcher stops all ranks when one exits with an error, so rank 0 must print first
    comm.destroy_process_group()
    return status


def _sweep(options: argparse.Namespace, job: dict[str, object]) -> int:
    op, size, is_root = options.op, comm.get_world_size(), comm.get_rank() == 0
    if op == "send" and size == 1:
        raise InputError("--op send needs at least 2 ranks, and this job has 1.")
    if is_root and not options.json:
        heading = ", ".join(f"{key} {value}" for key, value in job.items())
        print(heading, _line(_COLUMNS), sep="\n", flush=True)
    rows: list[Row] = []
    for count in [0] if op == "barrier" else _counts(options.min_bytes, options.max_bytes):
        case = prepare(op, count, get_accelerator().current_device_name())
        if case.count or op == "barrier":
            rows.append(_row(op, case, size))
            if is_root and not options.json:
                print(_line(rows[-1].cells()), flush=True)
    if not rows:
        raise InputError(f"{op} needs 4 bytes for each of {size} ranks: raise --max-bytes to {4 * size}.")
    if is_root and options.json:
        print(json.dumps({"version": 1, **job, "results": [asdict(row) for row in rows]}), flush=True)
    wrong = sum(row.wrong for row in rows)
    if is_root and wrong:
        print(f"rankwise bench: {wrong} elements were wrong. Do not train over this link.", file=sys.stderr)
    return int(wrong > 0)


def _counts(min_bytes: int | None, max_bytes: int | None) -> list[int]:
    """Numbers of elements: the smallest, four times as many each time, and the largest."""
    first = (min_bytes or _MIN_BYTES) // DTYPE.itemsize
    last = max(first, (max_bytes or _MAX_BYTES) // DTYPE.itemsize)
    return sorted({min(first * 4**power, last) for power in range(last.bit_length())})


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
        sys.exit(run(parse(sys.argv[1:])))
    except (RankwiseError, AcceleratorError) as error:
        sys.exit(f"rankwise bench: {error}")
