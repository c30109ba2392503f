"""Notices ranks that pass different sizes, dtypes, roots or reductions to one collective on torch's gloo.

gloo would mix their bytes, or abort. Asking the peers would double each call's latency, so the ranks of a job
on one host post their arguments in shared memory instead, and whichever arrives later compares them.
"""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise._common import words
from rankwise._common.errors import SetupError
from rankwise._common.process import pid_space
from rankwise.comm._store import PrefixStore, Store, poll
from rankwise.comm.backends import _torch
from rankwise.comm.backends._installed import require_shm
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import host_empty
from rankwise.comm.backends._interface.transport import signature
from rankwise.comm.backends._process_group.board import BYTES_PER_RANK, Board
from rankwise.comm.backends._transports.shm_mapping import Mapping

_WITHDRAWAL_SECONDS = 1.0  # for a peer whose call torch refuses to take its entry back
_UNUSED_TAG = 2**31 - 1


class GlooCheck:
    def __init__(self, rendezvous: Rendezvous) -> None:
        mapping = Mapping(rendezvous, rendezvous.size * BYTES_PER_RANK)
        mapping.close()
        self._board = Board(memoryview(mapping.memory), rendezvous.rank)
        self._latest: dict[str, tuple[int, int]] = {}  # the number and key of each group's latest call

    def run(
        self, name: str, arguments: str, group: Any, call: Callable[[], Any], on_refusal: Callable[[], None]
    ) -> Any:
        """`call()`, which is collective `name` on `group`, unless a peer has other `arguments`."""
        number, group_name = _torch.calls_made(group), group.group_name
        previous, previous_key = self._latest.get(group_name, (None, 0))
        # A number comes twice if torch has refused a call, or has put it off to coalesce it. A name that is
        # not a number may come twice too.
        if number is None or number == previous or not group_name.isdigit():
            return call()
        # gloo numbers sends and receives too, so equal numbers mean one call only while all earlier ones did.
        key, value = signature(group_name, previous_key, number, name), signature(arguments)
        self._latest[group_name] = number, key
        members = dist.get_process_group_ranks(group)

        def others() -> list[int]:
            return [rank for rank in members if self._board.differs(rank, key, value)]

        def error() -> dist.DistBackendError:
            return dist.DistBackendError(
                f"{name} failed on rank {dist.get_rank()} (gloo backend): it passed {arguments}, but "
                f"{words.ranks(others())} passed another size, dtype, root or reduction. "
                "The group cannot be used again."
            )

        self._board.post(key, value)
        if not poll(lambda: not others(), _WITHDRAWAL_SECONDS):
            on_refusal()
            _disconnect(group)
            raise error()
        try:
            return call()
        except Exception as failure:
            if _torch.calls_made(group) == number:
                self._board.withdraw(key)
            elif others():
                raise error() from failure
            raise


def connect(store: Store, timeout: float) -> GlooCheck | None:
    """Every rank calls this as the job starts. It gives None on all of them if they can share no memory."""
    ranks = range(dist.get_world_size())
    rendezvous = Rendezvous(PrefixStore("rankwise-gloo-check", store), dist.get_rank(), ranks, timeout)
    try:
        require_shm()
        space = pid_space()
    except SetupError:
        space = None
    if set(rendezvous.exchange(space)) == {space} != {None}:
        with contextlib.suppress(SetupError):
            return GlooCheck(rendezvous)
    return None


def _disconnect(group: Any) -> None:
    """End the wait of the peers that are in the call already. Only a time-out closes gloo's connections."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            _torch.host_backend(group).recv([host_empty(1)], peer, _UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )
