"""What the logger needs from the job that it runs in. `rankwise.comm` supplies it."""

from collections.abc import Callable
from typing import Protocol

from rankwise.logging._model.records import Identity
from rankwise.logging._model.settings import Settings


class Runtime(Protocol):
    def follow(self, settings: Settings) -> None:
        """Start, change or stop observing."""

    def identity(self) -> Identity: ...

    def poll(self) -> None:
        """Record the ends of calls that have ended unnoticed, without waiting for any."""

    def has_peers(self) -> bool: ...

    def rendezvous(self) -> list[int] | None:
        """None once every rank has called this; after a while, the ranks that have not."""

    def exchange(self, payload: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        """One rank's `combine` of every rank's payload, on every rank."""


class Alone:
    """The runtime of a logger that belongs to no job."""

    def follow(self, settings: Settings) -> None:
        pass

    def identity(self) -> Identity:
        return Identity()

    def poll(self) -> None:
        pass

    def has_peers(self) -> bool:
        return False

    def rendezvous(self) -> list[int] | None:
        return None

    def exchange(self, payload: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        return combine([payload])
