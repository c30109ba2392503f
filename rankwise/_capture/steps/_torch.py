"""The private names of torch through which a step's phases are observed."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling
from torch.utils.data import dataloader

from rankwise._capture._torch import backward_pass as backward_pass
from rankwise._capture._torch import never_compile

_Function = TypeVar("_Function", bound=Callable[..., Any])

LOADING = (dataloader.DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__")
BACKWARD = torch.autograd, "_engine_run_backward"
"""Both `backward()` and `autograd.grad()` call this."""

graph_size: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""How many nodes this thread has ever added to autograd's graphs."""


def code_in_workers(iterator: Any) -> CodeType | None:
    """The dataset's function that a loader's worker processes run, if it has workers."""
    if not getattr(iterator, "_num_workers", 0):
        return None
    dataset = iterator._dataset
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    name = "__iter__" if isinstance(dataset, torch.utils.data.IterableDataset) else "__getitem__"
    return getattr(getattr(type(dataset), name, None), "__code__", None)


def never_compiled(function: _Function) -> _Function:
    never_compile(function, recursively=True)
    return function


def optimizer_hook(function: Callable[[torch.optim.Optimizer], None]) -> Callable[..., None]:
    """A hook that adds nothing to the graph of a compiled `optimizer.step()`, and does not break it."""

    def hook(optimizer: torch.optim.Optimizer, _args: Any, _options: Any) -> None:
        if not is_compiling():
            function(optimizer)

    return never_compiled(hook)
