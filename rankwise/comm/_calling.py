"""What all of our collectives do around torch's: name the call for the logger, and explain two mistakes."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from rankwise._errors import RankwiseError
from rankwise.comm._groups import require_membership, require_start
from rankwise.comm._logger import observer
from rankwise.logging._operations import CODES

Debug = bool | str | None
"""True adds the caller to this call's name. A string replaces the caller's name when `debug` is configured."""


def call(
    name: str, prof: bool, log_name: str | None, debug: Debug, function: Callable[..., Any], *args: Any
) -> Any:
    """`function(*args)`, logged as `log_name` or else `name`. A compiled graph keeps no names."""
    try:
        if is_dynamo_compiling() or not observer.active:
            return function(*args)
        if name in CODES and not (prof or log_name or debug):
            return function(*args)  # the logger's own choice of name is already right
        with observer.scope(default=name, label=log_name, prof=prof, debug=debug):
            return function(*args)
    except (ValueError, RuntimeError) as error:
        if not isinstance(error, RankwiseError):
            _explain(name, error)
        raise


def _explain(name: str, error: Exception) -> None:
    try:
        require_start(name)
        if "Group -100 is not registered" in str(error):
            require_membership(name, -100)  # type: ignore[arg-type]
    except RankwiseError as clearer:
        raise clearer from None
