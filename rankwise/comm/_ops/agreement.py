"""Which arguments of each collective must be the same on all ranks, for the check of calls on gloo."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from rankwise.comm._ops.fallbacks import op_name
from rankwise.comm._ops.in_flight import tensors_in
from rankwise.comm._ops.routing import is_gloo, whole_group
from rankwise.comm._session.logger import tracker
from rankwise.comm.backends import gloo_checks


class _Places(NamedTuple):
    """Where they are among the arguments of torch's function, whose last but one is the group."""

    tensors: int
    root: int | None = None
    op: int | None = None
    same_size: bool = True


_PLACES = {
    "all_reduce": _Places(0, op=1),
    "reduce": _Places(0, root=1, op=2),
    "broadcast": _Places(0, root=1),
    **dict.fromkeys(["all_gather", "all_gather_into_tensor"], _Places(0)),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_tensor"], _Places(1, op=2)),
    "all_to_all": _Places(1, same_size=False),
    "all_to_all_single": _Places(1),
    **dict.fromkeys(["gather", "scatter"], _Places(0, root=2)),
}
_OTHER_NAMES = dict.fromkeys(["allgather_fn", "all_gather_coalesced"], "all_gather_into_tensor")
_OTHER_NAMES["reduce_scatter_fn"] = "reduce_scatter_tensor"
CHECKED = frozenset(_PLACES | _OTHER_NAMES)


def checked(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, through the job's `GlooCheck` if it is a collective on gloo."""
    if is_dynamo_compiling():  # after a graph break, the compiler tries each function that is called
        return function(*args)
    operation = _OTHER_NAMES.get(name, name)
    places, check = _PLACES[operation], gloo_checks.get(id(dist.group.WORLD))
    tensors = tensors_in(args[places.tensors])
    if check is None or not (tensors and is_gloo(args[-2], tensors)):
        return function(*args)
    has_splits = name == "all_to_all_single" and bool(args[2] or args[3])
    said = str(tensors[0].dtype)
    if places.same_size and not has_splits:
        said = f"{sum(tensor.numel() for tensor in tensors)} elements of {said}"
    elif not any(tensor.numel() for tensor in tensors):
        return function(*args)
    if places.root is not None:
        said += f", root {int(args[places.root])}"
    if places.op is not None:
        op = args[places.op]
        said += f", ReduceOp.{op_name(op[0] if isinstance(op, list) else op)}"
    # A peer whose parts are equal may leave the splits out, so the two forms are not compared.
    checked_as, group = operation + " with splits" * has_splits, whole_group(args[-2])

    def log_as_failed() -> None:
        """So that a report shows the mismatch, and not a rank that never came."""
        counted = tensors_in(args[1]) if operation.startswith("all_gather") else tensors
        root = -1 if places.root is None else dist.get_group_rank(group, args[places.root])
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in counted)
        if (call := tracker.begin(operation, group, nbytes, tensors[0].dtype, root)) is not None:
            tracker.end(call, failed=True)

    return check.run(checked_as, said, group, lambda: function(*args), log_as_failed)
