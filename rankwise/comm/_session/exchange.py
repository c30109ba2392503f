"""Brings every rank's log to rank 0 and its answer back, always in four collectives."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.accelerator import get_accelerator
from rankwise.comm import _torch
from rankwise.comm._bytes import all_gather_padded, to_bytes, to_tensor
from rankwise.comm._store import poll

TIMEOUT_SECONDS = 60.0


def rendezvous(progress: str) -> list[int] | None:
    """Wait for every rank through the job's store. Returns None if all arrived, else the absent ranks.

    A collective that one rank enters alone would hang, or pair up with the others' next one. `progress`
    says how far the job has got, so that a late rank can tell that the others have stopped waiting for it.
    """
    store = _torch.store("summary")
    rank, size = dist.get_rank(), dist.get_world_size()
    turn = store.add("turn", 0)

    def arrived(other: int, when: int) -> bool:
        return bool(store.check([f"seen/{other}"]) and int(store.get(f"seen/{other}")) >= when)

    missed_last_turn = turn and progress and not arrived(rank, turn - 1)
    if missed_last_turn and store.get(f"{turn - 1}/outcome") == progress.encode():
        store.set(f"seen/{rank}", str(turn - 1))
        return [rank]

    def decide(outcome: str) -> None:
        store.compare_set(f"{turn}/outcome", "", outcome)
        store.compare_set("turn", str(turn), str(turn + 1))

    store.set(f"seen/{rank}", str(turn))
    if store.add(f"{turn}/arrived", 1) == size:
        decide("go")
    if not poll(lambda: store.check([f"{turn}/outcome"]), TIMEOUT_SECONDS):
        decide(progress or "abandoned")
    if store.get(f"{turn}/outcome") == b"go":
        return None
    return [other for other in range(size) if not arrived(other, turn)]


def catch_up() -> None:
    """Wait for the device's queued work, so that every call has been timed before the logs are sent."""
    torch.zeros(1, device=_device()).cpu()


def exchange(payload: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
    """Rank 0's `combine` of every rank's payload, on every rank."""
    device, size, is_root = _device(), dist.get_world_size(), dist.get_rank() == 0

    def length_of(data: bytes) -> torch.Tensor:
        return to_tensor(len(data).to_bytes(8, "little"), 8, device)

    gathered = all_gather_padded(length_of(payload), size, _torch.all_gather_single)
    lengths = [int.from_bytes(length, "little") for length in gathered]
    own = to_tensor(payload, max(lengths), device)
    parts = [torch.empty_like(own) for _ in range(size)] if is_root else []
    dist.gather(own, parts or None, dst=0)
    answer = combine([to_bytes(parts.pop(0))[:length] for length in lengths]) if is_root else b""

    dist.broadcast(length := length_of(answer), src=0)
    nbytes = int.from_bytes(to_bytes(length), "little")
    dist.broadcast(result := to_tensor(answer, nbytes, device), src=0)
    return to_bytes(result)[:nbytes]


def _device() -> str:
    """The accelerator's device, or the CPU if the job has a backend only for that."""
    device = get_accelerator().communication_device_name()
    served = _torch.device_types(dist.group.WORLD)
    return "cpu" if "cpu" in served and torch.device(device).type not in served else device
