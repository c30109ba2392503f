"""Brings every rank's log to rank 0 and its answer back, in four collectives however long the logs are.

Everything travels as bytes, which no vendor's library rounds, in tensors on the accelerator's device.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from rankwise.accelerator import get_accelerator
from rankwise.comm import _torch

TIMEOUT_SECONDS = 60.0
_LENGTH = np.dtype("<i8")


def rendezvous(progress: str) -> list[int] | None:
    """Agree, through the job's store, on whether all ranks have come. None if so, else those that have not.

    A collective that one rank enters alone would hang, or pair up with the others' next one. `progress`
    says how far the job has got, so that a rank can tell that the others have given up waiting for it.
    """
    store = _torch.store("summary")
    rank, size = dist.get_rank(), dist.get_world_size()
    turn = store.add("turn", 0)

    def came(other: int, when: int) -> bool:
        return bool(store.check([f"seen/{other}"]) and int(store.get(f"seen/{other}")) >= when)

    if (
        turn
        and progress
        and not came(rank, turn - 1)
        and store.get(f"{turn - 1}/outcome") == progress.encode()
    ):
        store.set(f"seen/{rank}", str(turn - 1))
        return [rank]

    def decide(outcome: str) -> None:
        store.compare_set(f"{turn}/outcome", "", outcome)
        store.compare_set("turn", str(turn), str(turn + 1))

    store.set(f"seen/{rank}", str(turn))
    if store.add(f"{turn}/arrived", 1) == size:
        decide("go")
    deadline, pause = time.monotonic() + TIMEOUT_SECONDS, 0.0005
    while not store.check([f"{turn}/outcome"]):
        if time.monotonic() > deadline:
            decide(progress or "abandoned")
        time.sleep(pause := min(pause * 1.5, 0.1))
    if store.get(f"{turn}/outcome") == b"go":
        return None
    return [other for other in range(size) if not came(other, turn)]


def catch_up() -> None:
    """Wait for the device's queued work, as the exchange must anyway, so that all calls have times."""
    torch.zeros(1, device=_device()).cpu()


def exchange(payload: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
    """Rank 0's `combine` of every rank's payload, on every rank."""
    device, size, leads = _device(), dist.get_world_size(), dist.get_rank() == 0

    def blank(nbytes: int) -> torch.Tensor:
        return torch.empty(_padded(nbytes), dtype=torch.uint8, device=device)

    def upload(data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data.ljust(_padded(len(data)), b"\0")), dtype=torch.uint8).to(
            device
        )

    def download(tensor: torch.Tensor) -> bytes:
        return tensor.cpu().numpy().tobytes()

    def length_of(data: bytes) -> torch.Tensor:
        return upload(np.array(len(data), _LENGTH).tobytes())

    gathered = blank(size * _LENGTH.itemsize)
    _torch.all_gather_single(gathered, length_of(payload))
    lengths = np.frombuffer(download(gathered), _LENGTH).tolist()

    parts = [blank(max(lengths)) for _ in range(size)] if leads else []
    dist.gather(upload(payload.ljust(max(lengths), b"\0")), parts or None, dst=0)
    answer = combine([download(parts.pop(0))[:length] for length in lengths]) if leads else b""

    length = length_of(answer)
    dist.broadcast(length, src=0)
    nbytes = int(np.frombuffer(download(length), _LENGTH)[0])
    result = upload(answer) if leads else blank(nbytes)
    dist.broadcast(result, src=0)
    return download(result)[:nbytes]


def _padded(nbytes: int) -> int:
    """Some libraries resize a tensor of an odd number of bytes, and skip an empty one."""
    return max(-(-nbytes // 8), 1) * 8


def _device() -> str:
    """The accelerator's device, unless the job's library was started for another kind alone."""
    device = get_accelerator().communication_device_name()
    served = _torch.device_types(dist.group.WORLD)
    return "cpu" if "cpu" in served and torch.device(device).type not in served else device
