"""Inputs for checking a backend, and the results that they must give, worked out on Python's own integers."""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce

import torch
from torch import Tensor

# Values repeat with a prime period, so data that lands a power of two away from its place is noticed.
_PERIOD = 251

_REDUCERS: dict[str, Callable[[list[int]], float]] = {
    "SUM": sum,
    "AVG": lambda values: sum(values) / len(values),
    "PRODUCT": math.prod,
    "MIN": min,
    "MAX": max,
    "BAND": lambda values: reduce(operator.and_, values),
    "BOR": lambda values: reduce(operator.or_, values),
    "BXOR": lambda values: reduce(operator.xor, values),
}
REDUCTIONS = tuple(_REDUCERS)
BITWISE = ("BAND", "BOR", "BXOR")


def message(sender: int, receiver: int, count: int, dtype: torch.dtype) -> Tensor:
    """What `sender` has for `receiver`: different for each pair, and exact in every dtype."""
    period = (torch.arange(_PERIOD, device="cpu") * 7 + sender * 31 + receiver * 17) % 101
    return _tiled((period % 2 if dtype is torch.bool else period).to(dtype), 0, count)


def operand(op: str, rank: int, size: int, count: int, dtype: torch.dtype) -> Tensor:
    """One rank's input to a reduction."""
    values = [_value(op, rank, size, place, dtype) for place in range(_PERIOD)]
    return _tiled(torch.tensor(values, device="cpu").to(dtype), 0, count)


def result(op: str, size: int, start: int, count: int, dtype: torch.dtype) -> Tensor:
    """`count` elements of the reduction of all ranks' operands, from element `start` on."""
    return _tiled(_result_period(op, size, dtype), start, count)


@cache
def _result_period(op: str, size: int, dtype: torch.dtype) -> Tensor:
    columns = ([_value(op, rank, size, place, dtype) for rank in range(size)] for place in range(_PERIOD))
    return torch.tensor(list(map(_REDUCERS[op], columns)), dtype=torch.float64, device="cpu").to(dtype)


def _value(op: str, rank: int, size: int, place: int, dtype: torch.dtype) -> int:
    # Three ranks take part in each sum or product, so that it fits in eight bits in a job of any size.
    if op in ("SUM", "AVG", "PRODUCT") and (rank + place) % size >= 3:
        return int(op == "PRODUCT")
    mixed = (place * place * (rank + 2) + place * 3 + rank * 5) % 97
    return mixed % 2 if dtype is torch.bool else mixed % 11 - 5 if dtype.is_signed else mixed % 6


def _tiled(period: Tensor, start: int, count: int) -> Tensor:
    return period.roll(-start).repeat(count // _PERIOD + 1)[:count]
