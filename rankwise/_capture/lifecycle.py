"""Hooks on the start and the end of torch's jobs and of their helper processes. They stay once installed."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise._capture import _torch
from rankwise._capture.patching import Function, wrap
from rankwise._common import process


def on_world_change(listener: Callable[[], None]) -> None:
    """Call `listener` whenever torch has started or ended its default group."""

    def make(original: Function) -> Function:
        def update(group: Any) -> None:
            original(group)
            listener()

        return update

    wrap((*_torch.SET_WORLD, make))


def on_new_timeout(listener: Callable[[Any], object]) -> None:
    """Call `listener` with each group whose timeout the program has changed."""

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def set_timeout(timeout: Any, group: Any = None) -> None:
            original(timeout, group)
            listener(group or dist.group.WORLD)

        return set_timeout

    wrap(*((owner, name, make) for owner, name in _torch.SET_TIMEOUT))


def around_start_up(context: Callable[[int, int], contextlib.AbstractContextManager[None]]) -> None:
    """Run `init_process_group` inside `context(rank, world_size)`; -1 stands for unknown."""
    is_starting = ContextVar("rankwise_is_starting", default=False)

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def init_process_group(*args: Any, **options: Any) -> Any:
            if is_starting.get():  # one of the references leads to another
                return original(*args, **options)
            names = "backend", "init_method", "timeout", "world_size", "rank"
            given, token = dict(zip(names, args, strict=False)) | options, is_starting.set(True)
            try:
                with context(_given(given, "rank"), _given(given, "world_size")):
                    return original(*args, **options)
            finally:
                is_starting.reset(token)

        return init_process_group

    # `init_device_mesh` has its own reference, and a library may have replaced any of them, as Gaudi's does.
    modules = [own for own in (dist, c10d, dist.device_mesh) if hasattr(own, "init_process_group")]
    wrap(*((module, "init_process_group", make) for module in modules))


def _given(arguments: dict[str, Any], name: str) -> int:
    texts = str(arguments.get(name)), os.environ.get(name.upper(), "")
    return next((int(text) for text in texts if text.isdecimal()), -1)


def on_loader_worker(listener: Callable[[int, Any], None]) -> None:
    """Have each worker of a data loader call `listener` with its id and its fetcher as it starts."""

    def make(original: Function) -> Function:
        def create_fetcher(*args: Any, **options: Any) -> Any:
            fetcher = original(*args, **options)
            if (worker := torch.utils.data.get_worker_info()) is not None:
                listener(worker.id, fetcher)
            return fetcher

        return create_fetcher

    wrap((*_torch.CREATE_FETCHER, make))


def on_fatal_exception(listener: Callable[[BaseException], None]) -> None:
    """Before Python prints an uncaught exception, and before a `finally` ends the job because of one."""

    def make_hook(original: Function) -> Function:
        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            if error is process.uncaught_exception():  # a program may call the hook only to print
                listener(error)
            original(kind, error, traceback)

        return excepthook

    def make_destroy(original: Function) -> Function:
        @functools.wraps(original)
        def destroy_process_group(group: Any = None, *args: Any, **options: Any) -> Any:
            if group in (None, dist.group.WORLD) and (error := sys.exc_info()[1]) is not None:
                listener(error)
            return original(group, *args, **options)

        return destroy_process_group

    wrap((sys, "excepthook", make_hook), (dist, "destroy_process_group", make_destroy), recursively=False)


def on_spawned_failure(listener: Callable[[BaseException], None]) -> None:
    """`mp.spawn` turns a worker's exception into an exit, of which newer Pythons tell no exit handler."""

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def run(*args: Any) -> None:
            try:
                original(*args)
            except SystemExit as error:
                listener(error)
                raise

        return run

    spawn = importlib.import_module("torch.multiprocessing.spawn")  # torch has a function of that name too
    wrap((spawn, _torch.RUN_SPAWNED, make), recursively=False)
