"""`monitored_barrier` for the libraries that lack it: a roll call through the store."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankwise import _words
from rankwise.comm._session.logger import tracker


def monitored_barrier(
    group: ProcessGroup | None, timeout: timedelta | float | None, wait_all_ranks: bool
) -> None:
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)
    whole = dist.group.WORLD if group is None else group
    if getattr(whole, "stages_through_host", False):
        own: Callable[..., Any] = whole.monitored_barrier  # type: ignore[union-attr]
        own(timeout, wait_all_ranks)
    elif not isinstance(whole, ProcessGroup) or dist.get_backend(whole) == "gloo":
        dist.monitored_barrier(group, timeout, wait_all_ranks)
    else:
        limit = dist.default_pg_timeout if timeout is None else timeout
        call = tracker.begin("monitored_barrier", whole, 0, None)
        failed = True
        try:
            _roll_call(whole, limit.total_seconds())
            failed = False
        finally:
            if call is not None:
                tracker.end(call, failed=failed)


def _roll_call(group: ProcessGroup, seconds: float) -> None:
    """Counters only, so the store does not grow. No rank starts a turn before all have had the last."""
    store = dist.PrefixStore("rankwise/roll_call", group.get_group_store())  # type: ignore[attr-defined]
    turn = store.add(str(group.rank()), 1)
    arrived = store.add("all", 1)
    deadline, pause = time.monotonic() + seconds, 0.0002
    while arrived < turn * group.size():
        if time.monotonic() > deadline:
            members = enumerate(dist.get_process_group_ranks(group))
            if absent := [rank for place, rank in members if store.add(str(place), 0) < turn]:
                raise dist.DistBackendError(
                    f"{_words.ranks(absent).capitalize()} did not reach monitored_barrier() in {seconds:g} s."
                )
            return
        time.sleep(pause := min(pause * 1.5, 0.05))
        arrived = store.add("all", 0)
