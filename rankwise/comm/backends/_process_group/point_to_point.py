"""Point-to-point calls, and the monitored barrier that is made of them."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from rankwise._common.errors import InputError
from rankwise.comm._session.logger import tracker
from rankwise.comm.backends._interface.staging import Part, Staging, host_empty, part_of
from rankwise.comm.backends._interface.transport import FIRST_USER_TAG, MONITOR_TAG, Transport
from rankwise.comm.backends._scheduling.scheduler import Scheduler
from rankwise.comm.backends._scheduling.work import Work


def check(transport: Transport, op: str, peer: int | None, tag: int) -> None:
    if peer is not None and not 0 <= peer < transport.size:
        raise InputError(f"{op} names rank {peer}, but the group's ranks are 0 to {transport.size - 1}.")
    if peer == transport.rank or transport.size == 1:
        raise InputError(f"{op} needs another rank as its peer. To move data within a rank, use copy_().")
    highest = transport.max_tag - FIRST_USER_TAG
    if not 0 <= tag <= highest:
        raise InputError(
            f"The tag is {tag}, but this {transport.name} library takes tags from 0 to {highest}."
        )


def post(
    scheduler: Scheduler,
    op: str,
    data: Part,
    peer: int | None,
    tag: int,
    staging: Staging,
    results: list[Tensor],
    record: Any,
) -> Work:
    """Post a send or a receive at once, so that it never queues behind a collective or another transfer."""
    transport = scheduler.transport
    try:
        if transport.failure is not None:
            raise DistBackendError(transport.failure)
        start: Any = transport.send if op == "send" else transport.recv
        transfer = start(data, peer, FIRST_USER_TAG + tag, results[0].dtype if results else torch.uint8)
    except Exception as error:
        scheduler.fail(op, error)
        if record is not None:
            tracker.end(record, failed=True)
        raise DistBackendError(transport.failure) from None

    peers = [other for other in range(transport.size) if other != transport.rank] if peer is None else [peer]
    return scheduler.submit(op, lambda: staging.run(transfer), results, record, peers)


def monitored_barrier(scheduler: Scheduler, seconds: float, name_all: bool) -> None:
    """Each rank signals rank 0 and waits for its reply. Rank 0's error names one absent rank, or all."""
    transport = scheduler.transport

    def signal(op: str, peer: int) -> Work:
        data = part_of(host_empty(1))
        return post(scheduler, op, data, peer, MONITOR_TAG - FIRST_USER_TAG, Staging(), [], None)

    usual = transport.timeout
    transport.timeout = max(usual, 2 * seconds + 1)  # the deadlines below must come first
    try:
        # Rank 0 may itself come up to `seconds` late, and only it can tell who is absent.
        peers, timeout = (range(1, transport.size), seconds) if transport.rank == 0 else ([0], 2 * seconds)
        deadline = time.monotonic() + timeout
        reports = {peer: signal("recv", peer) for peer in peers}
        sent = [signal("send", 0)] if transport.rank else []
        for work in reports.values():
            work.join(0)  # starts the receive, so that all are awaited together
        absent = [
            peer for peer, work in reports.items() if not work.join(max(0, deadline - time.monotonic()))
        ]
        if absent:
            names = transport.name_peers(absent if name_all else absent[:1])
            scheduler.fail("monitored_barrier", f"{names} did not pass it within {seconds:g} s")
        for work in [*reports.values(), *(sent or [signal("send", peer) for peer in peers])]:
            work.wait()
    finally:
        transport.timeout = usual
