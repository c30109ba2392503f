"""Reductions and splits, against Python's own integers."""

import math
import operator
from fractions import Fraction
from functools import reduce

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import ReduceOp

from rankwise.comm._reduction import reduction_for
from rankwise.comm.backends._process_group.collectives import split_counts

FOLDS = {
    "SUM": sum,
    "AVG": lambda values: math.trunc(Fraction(sum(values), len(values))),
    "PRODUCT": math.prod,
    "MIN": min,
    "MAX": max,
    "BXOR": lambda values: reduce(operator.xor, values),
}


@given(
    st.sampled_from(sorted(FOLDS)), st.lists(st.integers(-99, 99), min_size=1, max_size=8), st.integers(0, 1)
)
def test_parts_fold_into_either_of_the_first_two(name, values, target):
    parts = [torch.tensor([value]) for value in values]
    reduction_for(ReduceOp(getattr(ReduceOp, name))).combine(parts, out := parts[target % len(parts)])
    assert out.item() == FOLDS[name](values)


@given(st.lists(st.integers(-256, 256), min_size=1, max_size=16))
def test_a_bf16_sum_is_rounded_once(values):
    parts = [torch.tensor([value], dtype=torch.bfloat16) for value in values]
    reduction_for(ReduceOp.SUM).combine(parts, out := torch.empty_like(parts[0]))
    assert out == torch.tensor(sum(values), dtype=torch.bfloat16)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.lists(st.integers(0, 3), max_size=2))
def test_splits_count_whole_rows(splits, row):
    tensor = torch.empty(sum(splits), *row)
    assert split_counts(tensor, splits, len(splits)) == [part.numel() for part in tensor.split(splits)]
