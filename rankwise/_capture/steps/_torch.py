"""The private names of torch through which a step's phases are observed."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.fx.traceback
from torch.compiler import is_compiling
from torch.utils.data import dataloader

from rankwise._capture._torch import backward_pass as backward_pass
from rankwise._capture._torch import is_fake as is_fake
from rankwise._capture._torch import never_compile
from rankwise._common import stacks

_Function = TypeVar("_Function", bound=Callable[..., Any])

LOADING = (dataloader.DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__")
BACKWARD = torch.autograd, "_engine_run_backward"
"""Both `backward()` and `autograd.grad()` call this."""
GRAD_MODES = (
    (torch.set_grad_enabled, "__init__"),  # `no_grad` calls this, and TorchScript compiles its own methods
    (torch.set_grad_enabled, "__exit__"),
    (torch.inference_mode, "__enter__"),
    (torch.inference_mode, "__exit__"),
)
SAVE_TRACEBACK = torch.fx.traceback, "format_stack"
"""Anomaly detection calls this for each operator."""
GRAD_MODE_FILES = "grad_mode.py", "_contextlib.py", "/contextlib.py"
MODULE_CALL = torch.nn.Module._call_impl.__code__
_FIRST_FACTORS = {"AddmmBackward0": "_saved_mat1_sym_sizes", "MmBackward0": "_saved_self_sym_sizes"}

graph_size: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""How many nodes this thread has ever added to autograd's graphs."""


def output_shape(node: Any) -> Sequence[int]:
    """Of the tensor that the operator behind a node of autograd's graph gave."""
    shape: Sequence[int] = node._input_metadata[0].shape
    return shape


def float32_product(node: Any) -> Sequence[int]:
    """The three sizes of the float32 matrix product behind a node; none for any other node."""
    if (first := _FIRST_FACTORS.get(type(node).__name__)) and node._input_metadata[0].dtype == torch.float32:
        return *output_shape(node), *getattr(node, first, ())[1:]
    return ()


def sequence_number(node: Any) -> int:
    """What `graph_size()` gave as the node was made."""
    return int(node._sequence_nr())


def workers_of(subject: Any) -> tuple[int, bool]:
    """For a loader or its iterator: how many workers it has, and whether it is starting or stopping them."""
    if isinstance(subject, dataloader.DataLoader):
        return subject.num_workers, getattr(subject, "_iterator", None) is None
    workers = getattr(subject, "_num_workers", 0)
    is_at_an_end = not (getattr(subject, "_num_yielded", 1) and getattr(subject, "_tasks_outstanding", 1))
    return workers, is_at_an_end and not getattr(subject, "_persistent_workers", True)


def batch_size_of(iterator: Any) -> int | None:
    """None unless the loader makes batches of one size."""
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return size if type(size) is int else None


def worker_line(iterator: Any) -> str | None:
    """The dataset's function that a loader's worker processes run, if it has workers."""
    if not getattr(iterator, "_num_workers", 0):
        return None
    dataset = getattr(iterator, "_dataset", None)
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    name = "__iter__" if isinstance(dataset, torch.utils.data.IterableDataset) else "__getitem__"
    code = getattr(getattr(type(dataset), name, None), "__code__", None)
    return code and _first_line(code)


@functools.lru_cache(64)
def _first_line(code: CodeType) -> str | None:
    is_users = stacks.is_users(code.co_filename)
    return stacks.place(code.co_filename, code.co_firstlineno, code.co_name) if is_users else None


def never_compiled(function: _Function) -> _Function:
    never_compile(function, recursively=True)
    return function


def optimizer_hook(function: Callable[[torch.optim.Optimizer], None]) -> Callable[..., None]:
    """A hook that adds nothing to the graph of a compiled `optimizer.step()`, and does not break it."""

    def hook(optimizer: torch.optim.Optimizer, _args: Any, _options: Any) -> None:
        if not is_compiling():
            function(optimizer)

    return never_compiled(hook)
