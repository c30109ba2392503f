"""What the logger needs from the job that it runs in. `rankwise.comm` supplies it."""

from collections.abc import Callable
from typing import Protocol

from rankwise.logging._model.records import Identity
from rankwise.logging._model.settings import Settings

Answer = tuple[bytes, list[bytes]]
"""What every rank gets, and a part for each. A part may arrive with zeros after it."""


class Runtime(Protocol):
    def follow(self, settings: Settings) -> None:
        """Start, change or stop observing."""

    def identity(self) -> Identity: ...

    def poll(self) -> None:
        """Record the ends of calls that have ended unnoticed, without waiting for any."""

    def has_peers(self) -> bool: ...

    def rendezvous(self) -> list[int] | None:
        """None once every rank has called this; after a while, the ranks that have not."""

    def exchange(self, payload: bytes, combine: Callable[[list[bytes]], Answer]) -> tuple[bytes, bytes]:
        """One rank combines every rank's payload. Each gets the answer for all, and its own part."""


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

    def exchange(self, payload: bytes, combine: Callable[[list[bytes]], Answer]) -> tuple[bytes, bytes]:
        shared, [own] = combine([payload])
        return shared, own
