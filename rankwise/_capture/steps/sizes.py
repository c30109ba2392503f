"""How large a step's data is. It is the evidence that batches differ, and reads no tensor's values."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rankwise._capture.steps import _torch

_MAX_DEPTH, _MAX_ITEMS, _MAX_NODES = 3, 16, 12


def elements_of(batch: Any, depth: int = _MAX_DEPTH) -> int:
    """Of the tensors in a batch from a loader. Only plain containers are opened, so no user's code runs."""
    if type(batch) is Tensor:
        return batch.numel()
    inner = getattr(batch, "__dict__", {}).get("data") if isinstance(batch, Mapping) else None  # a UserDict
    batch = inner if type(inner) is dict else batch
    if not depth or not isinstance(batch, dict | list | tuple):
        return 0
    items = dict.values(batch) if isinstance(batch, dict) else batch
    return sum(elements_of(item, depth - 1) for item in itertools.islice(items, _MAX_ITEMS))


def activations_of(loss: Any) -> int:
    """Of the last tensors from which a loss was computed, for a program whose batches no loader shows."""
    node, total = getattr(loss, "grad_fn", None), 0
    try:
        for _ in range(_MAX_NODES):
            if node is None:
                break
            total += math.prod(_torch.output_shape(node))
            node = next(
                (own for own, _ in node.next_functions if own is not None and own.next_functions), None
            )
    except (AttributeError, IndexError, RuntimeError):  # a nested tensor has no shape
        pass
    return total
