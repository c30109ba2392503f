"""Brings every rank's log to rank 0 and its answer back, in four collectives unless the logs are large."""

import struct
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.accelerator import get_accelerator
from rankwise.comm import _torch
from rankwise.comm._bytes import all_gather_padded, padded, to_bytes, to_tensor
from rankwise.comm._store import poll
from rankwise.logging._model.runtime import Answer

TIMEOUT_SECONDS = 60.0
MAX_DEVICE_BYTES = 32 * 2**20
_FIRST_BYTES = 2**14
_LENGTHS = struct.Struct("<QQ")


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


def exchange(payload: bytes, combine: Callable[[list[bytes]], Answer]) -> tuple[bytes, bytes]:
    """Rank 0 combines every rank's payload. Each rank gets the answer for all, and its own part."""
    device, size, is_root = _device(), dist.get_world_size(), dist.get_rank() == 0
    length = to_tensor(len(payload).to_bytes(8, "little"), 8, device)
    lengths = [
        int.from_bytes(own, "little") for own in all_gather_padded(length, size, _torch.all_gather_single)
    ]
    received = [bytearray() for _ in range(size * is_root)]
    for piece in _pieces(max(lengths), size):
        own = to_tensor(payload[piece], piece.stop - piece.start, device)
        rows = own.new_empty(size * is_root, len(own))
        dist.gather(own, list(rows) or None, dst=0)
        for data, row, total in zip(received, rows.cpu(), lengths, strict=False):
            data += to_bytes(row)[: max(total - piece.start, 0)]
        del rows
    shared, parts = combine([bytes(received.pop(0)) for _ in range(size)]) if is_root else (b"", [])

    # The answer for all is usually short, and then travels with the lengths.
    message = _LENGTHS.pack(len(shared), max(map(len, parts), default=0)) + shared
    message = _broadcast(message[:_FIRST_BYTES], _FIRST_BYTES, device)
    shared_length, part_length = _LENGTHS.unpack_from(message)
    for piece in _pieces(shared_length - _FIRST_BYTES + _LENGTHS.size, 0):
        message += _broadcast(shared[_FIRST_BYTES - _LENGTHS.size :][piece], piece.stop - piece.start, device)
    part = b""
    for piece in _pieces(part_length, size):
        own = to_tensor(b"", width := piece.stop - piece.start, device)
        sent = (
            to_tensor(b"".join(data[piece].ljust(width, b"\0") for data in parts), 0, device)
            if is_root
            else None
        )
        dist.scatter(own, None if sent is None else list(sent.view(size, -1)), src=0)
        part += to_bytes(own)
        del sent
    return message[_LENGTHS.size :][:shared_length], part


def _pieces(length: int, copies: int) -> list[slice]:
    """Slices of a message, so short that `copies` of one and one more fit in `MAX_DEVICE_BYTES`."""
    step = max(MAX_DEVICE_BYTES // (copies + 1) // 8, 1) * 8
    return [slice(start, min(start + step, padded(length))) for start in range(0, length, step)]


def _broadcast(data: bytes, width: int, device: str) -> bytes:
    dist.broadcast(tensor := to_tensor(data, width, device), src=0)
    return to_bytes(tensor)


def _device() -> str:
    """The accelerator's device, or the CPU if the job has a backend only for that."""
    device = get_accelerator().communication_device_name()
    served = _torch.device_types(dist.group.WORLD)
    return "cpu" if "cpu" in served and torch.device(device).type not in served else device
