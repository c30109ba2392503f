"""The process's comms logger, and the functions of `rankwise.comm` that drive it."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.compiler import is_dynamo_compiling

from rankwise._common.errors import InputError
from rankwise.comm._names import backend_of
from rankwise.comm._session.runtime import TorchRuntime
from rankwise.logging import CommsLogger
from rankwise.logging._model.settings import Settings

_runtime = TorchRuntime(lambda: backend_of(None))
_recorder = _runtime.recorder
observer, tracker, starting = _runtime.observer, _runtime.tracker, _runtime.starting
comms_logger = CommsLogger._attached(_recorder, _runtime)


def follow_environment() -> None:
    if log_dir := os.environ.get("RANKWISE_LOG_DIR", "").strip():
        comms_logger._apply(Settings(enabled=True, log_dir=Path(os.path.expanduser(log_dir)).absolute()))


def configure(
    deepspeed_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: Iterable[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    window: int | None = None,
) -> None:
    """Set up logging, before or after start-up. Keywords override the config; None changes nothing.

    Args:
        deepspeed_config: A dict, or the path of a JSON or Hjson file, with a `comms_logger` block.
        enabled: Whether anything is logged.
        prof_all: Log every call. Otherwise only those in `prof_ops` and those that pass `prof=True`.
        prof_ops: Operations or `log_name`s to log when `prof_all` is false.
        verbose: Print a line for each call on rank 0.
        debug: Add the calling function to each row's name.
        log_dir: Also write this rank's log into that folder, for `rankwise report`. It switches logging on.
        window: How many recent calls are kept one by one.
    """
    from rankwise.logging._model.config import updated  # pydantic is slow to import

    flags = {"enabled": enabled, "prof_all": prof_all, "verbose": verbose, "debug": debug}
    comms_logger._apply(
        updated(
            comms_logger._settings,
            deepspeed_config,
            prof_ops=prof_ops,
            log_dir=log_dir,
            window=window,
            **flags,
        )
    )


def log_summary(show_straggler: bool = False, return_dict: bool = False, *, print_log: bool = True) -> Any:
    """Print the summary on rank 0, and with `return_dict` give every rank its own as a dict.

    With `show_straggler` the ranks compare their logs, so all must call this. Without it nothing is sent.
    """
    return comms_logger.log_all(print_log, show_straggler, return_dict)


def reset_log() -> None:
    """Start the summary afresh, as at the end of an epoch. Log files keep the whole run."""
    comms_logger.reset_data()


def has_comm_data() -> bool:
    """Whether any call has been logged since the last reset."""
    return comms_logger.has_data()


def get_comm_operation_count() -> int:
    """How many calls have been logged since the last reset."""
    return comms_logger.get_total_operations()


def get_logged_comm_ops() -> list[str]:
    """The names of the summary's rows."""
    return comms_logger.get_operation_names()


def step() -> None:
    """Mark the end of a training step, in place of the optimizer's step, which ends one otherwise."""
    if is_dynamo_compiling():
        _recorder.step += 1
    else:
        _runtime.steps.mark_step()


def label(name: str) -> contextlib.AbstractContextManager[None]:
    """Within `with label(name):`, the calls that this thread makes, in any code, are logged as `name`."""
    if not isinstance(name, str) or not name:
        raise InputError(f"label() got {name!r}; expected a name such as 'optimizer'.")
    return contextlib.nullcontext() if is_dynamo_compiling() else observer.scopes.label(name)
