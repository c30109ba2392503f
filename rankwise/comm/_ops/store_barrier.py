"""`monitored_barrier` on every backend. Those that lack one get a barrier through the store."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankwise._common import words
from rankwise.comm._session.logger import tracker
from rankwise.comm._store import PrefixStore, poll


def monitored_barrier(
    group: ProcessGroup | None, timeout: timedelta | float | None, wait_all_ranks: bool
) -> None:
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)
    whole = dist.group.WORLD if group is None else group
    if getattr(whole, "stages_through_host", False):
        whole.monitored_barrier(timeout, wait_all_ranks)  # type: ignore[union-attr]
    elif not isinstance(whole, ProcessGroup) or dist.get_backend(whole) == "gloo":
        dist.monitored_barrier(group, timeout, wait_all_ranks)
    else:
        limit = dist.default_pg_timeout if timeout is None else timeout
        call = tracker.begin("monitored_barrier", whole, 0, None)
        failed = True
        try:
            _store_barrier(whole, limit.total_seconds())
            failed = False
        finally:
            if call is not None:
                tracker.end(call, failed=failed)


def _store_barrier(group: ProcessGroup, seconds: float) -> None:
    """It keeps one counter per rank and their total, so the store does not grow with the number of calls."""
    store = PrefixStore("rankwise/barrier", group.get_group_store())
    count = store.add(str(group.rank()), 1)
    due = count * group.size()
    if store.add("all", 1) >= due or poll(lambda: store.add("all", 0) >= due, seconds):
        return
    members = enumerate(dist.get_process_group_ranks(group))
    if absent := [rank for index, rank in members if store.add(str(index), 0) < count]:
        raise dist.DistBackendError(
            f"{words.ranks(absent).capitalize()} did not reach monitored_barrier() in {seconds:g} s."
        )
