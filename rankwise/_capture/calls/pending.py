"""What the host's and the devices' timers have in common: calls under way, and the waits for them."""

from collections.abc import Hashable
from typing import Any, Protocol

import torch

from rankwise._capture import _torch
from rankwise.logging._model.records import Call


class Waitable(Protocol):
    """Told when the program begins to wait for it, and when that wait returns or raises."""

    def begin_wait(self, alone: bool = True) -> None:
        """`alone` is false if the wait may last longer than this one thing does."""

    def end_wait(self, error: BaseException | None = None) -> None: ...


class Pending(Waitable, Protocol):
    """A call under way, or a batch of calls that end together."""

    calls: list[Call]

    def writes(self, storages: set[int]) -> bool:
        """Whether an output lies in one of these storages."""


Unwaited = dict[Hashable, Pending]
"""The calls that nobody has waited for yet, by the id of their `Work`."""


def flatten(tensors: Any) -> list[torch.Tensor]:
    return [leaf for part in tensors for leaf in flatten(part)] if isinstance(tensors, list) else [tensors]


def storages_of(tensors: Any) -> set[int]:
    return {_torch.storage_id(t) for t in flatten(tensors) if type(t) is torch.Tensor and not t.is_sparse}
