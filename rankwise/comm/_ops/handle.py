"""The handle of an asynchronous call that has something left to do once the backend has finished."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._torch import source_rank

Finish = Callable[[], object]


def writable(tensor: Tensor) -> Tensor:
    """The tensor, for a write that autograd does not see. It sees none of a backend's either."""
    return tensor.data if type(tensor) in (Tensor, torch.nn.Parameter) else tensor.detach()


class Handle(dist.Work):
    """An asynchronous call whose result is copied to its output when the caller waits for it or polls it."""

    def __init__(self, works: Sequence[Any], finish: Finish, results: list[Tensor]) -> None:
        super().__init__()
        self._works, self._results = works, results
        self._finish: Finish | None = finish
        self._waited = False
        self._lock = threading.Lock()
        self.on_delivery: Finish = lambda: None

    def wait(self, timeout: Any = None) -> bool:
        # A second wait on the host would repeat gloo's copy of a reduce-scatter, and never end for a receive.
        if not (self._waited and all(result.is_cpu for result in self._results)):
            for work in self._works:
                work.wait(*(() if timeout is None else (timeout,)))
        self._waited = True
        self._deliver()
        return True

    def _deliver(self) -> list[Tensor]:
        with self._lock, torch.inference_mode():  # in which any tensor can be written
            if self._finish is not None:
                self._finish()
                self._finish = None
                self.on_delivery()
        return self._results

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works) and self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        return source_rank(self._works[0])

    _source_rank = source_rank

    def get_future(self) -> Any:
        futures = [work.get_future() for work in self._works]
        ended = futures[0] if len(futures) == 1 else torch.futures.collect_all(futures)

        def deliver(_: object) -> list[Tensor]:
            for future in futures:
                future.wait()  # not the work: gloo finishes that only after its future's callbacks
            return self._deliver()

        return ended.then(deliver)


def conclude(works: Sequence[Any], finish: Finish, results: list[Tensor], async_op: bool) -> Handle | None:
    handle = Handle([work for work in works if work is not None], finish, results)
    if async_op:
        return handle
    handle.wait()
    return None
