"""torch's profiler, below the public class, which warns and changes the process's environment."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from rankwise._capture import patching

_TEARDOWN = "TEARDOWN_CUPTI"


def is_profiling() -> bool:
    """A profiler that is still warming up does not show here."""
    return bool(profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled())


def follow_profilers(on_start: Callable[[], None], on_stop: Callable[[], None]) -> patching.Undo:
    """Each is called first, whenever a profiler of torch's is prepared or started, or has stopped."""

    def after(callback: Callable[[], None]) -> Callable[[patching.Function], patching.Function]:
        def make(original: patching.Function) -> patching.Function:
            @functools.wraps(original)
            def followed(*args: Any, **options: Any) -> Any:
                callback()
                return original(*args, **options)

            return followed

        return make

    return patching.wrap(
        (profiler, "_prepare_profiler", after(on_start)),
        (profiler, "_run_on_profiler_start", after(on_start)),
        (profiler, "_run_on_profiler_stop", after(on_stop)),
    )


def start(device: str | None) -> Any:
    """Of the device's activity alone or, without a device, of the operators."""
    own: Any = profiler.profile(use_device=device, use_cpu=device is None, use_kineto=True)
    if device and own.use_device is None:
        raise RuntimeError(f"it does not know the device {device!r}")
    own.__enter__()
    own.use_device = (
        None  # or it stops by waiting for every stream, even for a receive that a later step answers
    )
    return own


def discard(own: Any) -> None:
    """Stop one whose trace another thread's profiler has cancelled. 2.13 crashes if there is no trace."""
    own._prepare_trace()
    stop(own, {})


def stop(own: Any, metadata: dict[str, object]) -> None:
    """The device's tracer stays: tearing it down races with the next profile, and can crash graphs."""
    if tears_down := os.environ.get(_TEARDOWN):
        os.environ[_TEARDOWN] = "0"
    try:
        for key, value in metadata.items():
            torch._C._autograd._add_metadata_json(key, json.dumps(value))
    finally:
        own.__exit__(None, None, None)
        os.environ.update({_TEARDOWN: tears_down} if tears_down else {})
