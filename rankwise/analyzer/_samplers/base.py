"""What the samplers share: this rank's shard, the epoch, and the position that a checkpoint stores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Sampler

import rankwise.comm as dist
from rankwise._common.errors import InputError, SetupError
from rankwise.analyzer._arguments import whole_number
from rankwise.analyzer._samplers._torch import read_ahead

SAMPLES_AT_ONCE = 1 << 12  # numpy's cost for each call is spread over about this many
_STATE_VERSION = 1


def shard(group: Any, rank: int | None, num_replicas: int | None) -> tuple[int, int]:
    """This process's rank among the data-parallel ranks, and their number."""
    if rank is not None or num_replicas is not None:
        if group is not None or rank is None or num_replicas is None:
            raise InputError("Give either group, or both rank and num_replicas, or none of them.")
        num_replicas = whole_number("num_replicas", num_replicas)
        return whole_number("rank", rank, 0, num_replicas), num_replicas
    if not torch.distributed.is_initialized():
        if dist.get_world_size_from_launcher() > 1:
            raise SetupError(
                "This job has several ranks but no process group yet, so all would draw the same batches. "
                "Call init_distributed() before making the sampler, or give it rank and num_replicas."
            )
        return 0, 1
    if hasattr(group, "get_group"):  # a DeviceMesh
        if group.ndim > 1:
            raise InputError('group is a mesh of several dimensions. Give one of them, such as mesh["dp"].')
        group = group.get_group()
    if (own := torch.distributed.get_rank(group)) < 0:
        raise InputError(
            "This rank is not in the sampler's group. Give each rank its own data-parallel group."
        )
    return own, torch.distributed.get_world_size(group)


@dataclass
class _Progress:
    """One pass over an epoch."""

    asked: int  # calls of `next`, and the batches that the pass skipped when it resumed
    ahead: int | None

    @property
    def delivered(self) -> int:
        return self.asked - (self.ahead or 0)


class ResumableSampler(Sampler[list[int]], ABC):
    """Every batch follows from the settings, the epoch and its number, so the ranks need not communicate."""

    def __init__(self, seed: int, group: Any, rank: int | None, num_replicas: int | None) -> None:
        self.seed = whole_number("seed", seed, 0)
        self.rank, self.num_replicas = shard(group, rank, num_replicas)
        self.epoch = 0
        self._first = 0
        self._progress: _Progress | None = None

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches in a whole epoch. It is the same on every rank and in every epoch."""

    @abstractmethod
    def _batches(self, epoch: int, first: int) -> Iterator[list[int]]:
        """This rank's batches of an epoch, from that number on."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What must stay the same for a position to keep its meaning."""

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without it, each finished pass is followed by the next epoch.

        A position that `load_state_dict` has restored is kept if it is in this epoch.
        """
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self.epoch or self._is_finished():
            self._first = 0
        self.epoch, self._progress = epoch, None

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """The position after the last batch that the loader delivered. It is the same on every rank.

        Batches that the loader's workers have only prefetched do not count. If something else reads ahead of
        your training loop, pass `batches`: how many of this epoch's batches the loop has used in all.
        """
        if batches is not None:
            batches = whole_number("batches", batches, 0, len(self) + 1)
        elif self._progress is None:
            batches = self._first
        elif self._progress.ahead is None:
            raise SetupError(
                "The sampler cannot tell which batches were used, because it is wrapped in another sampler "
                "or its loader has in_order=False. Call state_dict(batches=N), with this epoch's count."
            )
        else:
            batches = min(max(self._progress.delivered, self._first), len(self))
        return {"version": _STATE_VERSION, "epoch": self.epoch, "batches": batches, **self._identity()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a position that `state_dict` gave on any rank."""
        if not isinstance(state_dict, Mapping) or state_dict.get("version") != _STATE_VERSION:
            raise InputError(
                f"{state_dict!r:.80} is not what state_dict() of a rankwise sampler returns in this release."
            )
        for name, own in self._identity().items():
            if (saved := state_dict.get(name)) != own:
                raise InputError(
                    f"The state was saved with {name}={saved!r}, and this sampler has {name}={own!r}, so its "
                    "batches differ. Make the sampler as before, or start at an epoch with set_epoch()."
                )
        epoch = whole_number("The state's epoch", state_dict.get("epoch"), 0)
        self._first = whole_number("The state's batches", state_dict.get("batches"), 0, len(self) + 1)
        self.epoch, self._progress = epoch, None

    def _identity(self) -> dict[str, Any]:
        return {"seed": self.seed, "num_replicas": self.num_replicas, **self._settings()}

    def _is_finished(self) -> bool:
        return self._progress is not None and self._progress.delivered >= len(self)

    def _begin(self, ahead: int | None) -> tuple[_Progress, Iterator[list[int]]]:
        if self._is_finished():
            self.set_epoch(self.epoch + 1)
        self._progress = _Progress(self._first, ahead)
        return self._progress, self._batches(self.epoch, self._first)


class _Pass(Iterator[list[int]]):
    """It begins at the first `next`, because a loader with workers makes an iterator that it never uses."""

    def __init__(self, sampler: ResumableSampler) -> None:
        self._sampler = sampler
        self._begun: tuple[_Progress, Iterator[list[int]]] | None = None

    def __next__(self) -> list[int]:
        if self._begun is None:
            self._begun = self._sampler._begin(read_ahead())
        progress, batches = self._begun
        progress.asked += 1
        return next(batches)
