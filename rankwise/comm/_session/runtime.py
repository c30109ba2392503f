"""The logger's link to the running job: the session, and the exchange of logs between the ranks."""

from collections.abc import Callable

import torch.distributed as dist

from rankwise._capture.calls.scopes import Scope
from rankwise._capture.session import Session
from rankwise.comm._session import exchange
from rankwise.logging._model.runtime import Answer


class TorchRuntime(Session):
    """Implements `rankwise.logging`'s `Runtime` on torch.distributed."""

    def has_peers(self) -> bool:
        return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"

    def rendezvous(self) -> list[int] | None:
        _, world, _ = self.observer.register(dist.group.WORLD)  # type: ignore[arg-type]
        counts = world.collectives, self.recorder.step
        absent = exchange.rendezvous(str(counts) if self.observer.active and any(counts) else "")
        if absent is None:
            exchange.catch_up()
        return absent

    def exchange(self, payload: bytes, combine: Callable[[list[bytes]], Answer]) -> tuple[bytes, bytes]:
        answer: tuple[bytes, bytes] = self.observer.scopes.run(
            Scope(muted=True), exchange.exchange, payload, combine
        )
        return answer
