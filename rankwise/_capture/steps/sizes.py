"""How large a step's data and its graph are. No tensor's values are read."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from rankwise._capture.steps import _torch

_MAX_DEPTH, _MAX_ITEMS, _LAST_NODES, _MAX_NODES = 3, 16, 12, 5000


def shapes_in(batch: Any, depth: int = _MAX_DEPTH) -> Iterator[Sequence[int]]:
    """Of the tensors in a batch from a loader. Only plain containers are opened, so no user's code runs."""
    inner = getattr(batch, "__dict__", {}).get("data") if isinstance(batch, Mapping) else None  # a UserDict
    batch = inner if type(inner) is dict else batch
    if type(batch) is Tensor and not batch.is_nested:
        yield batch.shape
    elif depth and isinstance(batch, dict | list | tuple):
        read: Any = (
            dict.values
            if isinstance(batch, dict)
            else list.__iter__
            if isinstance(batch, list)
            else tuple.__iter__
        )
        for item in itertools.islice(read(batch), _MAX_ITEMS):
            yield from shapes_in(item, depth - 1)


def samples_in(shapes: Sequence[Sequence[int]], batch_size: int | None) -> int:
    """Of a batch with tensors of these shapes; 0 if that cannot be told. `batch_size` is the loader's.

    An epoch's last batch may be smaller. A batch may also have its sequence first, or be packed into one row.
    """
    leading = {shape[0] for shape in shapes if len(shape) and type(shape[0]) is int}
    common = leading.pop() if len(leading) == 1 else 0
    if batch_size is None:
        return common
    has_batch_size = any(batch_size in shape[:2] for shape in shapes)
    return common if 1 < common < batch_size and not has_batch_size else batch_size


def shapes_before(loss: Any) -> Iterator[Sequence[int]]:
    """Of the last tensors from which a loss was computed, for a program whose batches no loader shows."""
    node: Any = getattr(loss, "grad_fn", None)
    try:
        for _ in range(_LAST_NODES):
            yield _torch.output_shape(node)
            node = next(
                (own for own, _ in node.next_functions if own is not None and own.next_functions), None
            )
    except (AttributeError, IndexError, RuntimeError):  # the graph has ended, or a nested tensor has no shape
        return


class Sizes:
    """Counts elements, and remembers the shapes that show how much they vary."""

    def __init__(self, name: str, facts: dict[str, float | str]) -> None:
        self._name, self._facts, self._least, self._most = name, facts, math.inf, 0

    def count(self, shapes: Iterator[Sequence[int]]) -> dict[str, int]:
        # Comparing a symbolic size would add a guard to the graph that is being traced.
        found = [shape for shape in shapes if all(type(size) is int for size in shape)]
        total = sum(map(math.prod, found))
        if total and not self._least <= total <= self._most:
            text = str(list(max(found, key=math.prod)))
            if total < self._least:
                self._least, self._facts[f"least_{self._name}"] = total, text
            if total > self._most:
                self._most, self._facts[f"most_{self._name}"] = total, text
        return {self._name: total}


def nodes_older_than(loss: Any, graph_size: int) -> int:
    """How many of the nodes behind a loss were there when autograd's graphs had that size."""
    return sum(_torch.sequence_number(node) < graph_size for node in _nodes_behind(loss))


def float32_flop(loss: Any) -> int:
    """Of the float32 matrix products behind a loss, with the two for each that its backward pass makes."""
    shapes = filter(None, map(_torch.float32_product, _nodes_behind(loss)))
    return sum(6 * math.prod(own) for own in shapes if all(type(size) is int for size in own))


def _nodes_behind(loss: Any) -> list[Any]:
    """Up to a limit."""
    root: Any = getattr(loss, "grad_fn", None)
    nodes, seen = [root] * (root is not None), {root}
    for node in itertools.islice(nodes, _MAX_NODES):  # it grows meanwhile
        fresh = {own for own, _ in node.next_functions if own is not None} - seen
        seen |= fresh
        nodes += fresh
    return nodes
