"""A group's members in compact form."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankwise.logging._model.members import as_slice, compact, from_slice


@given(st.lists(st.integers(0, 12), unique=True, max_size=8))
def test_any_members_keep_their_order_and_equal_ones_compare_equal(ranks):
    assert list(compact(ranks)) == ranks
    assert {compact(ranks): 1}[compact(tuple(ranks))]
    assert (found := as_slice(ranks)) is None or from_slice(*found) == compact(ranks)


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=5))
def test_a_slice_of_a_mesh_takes_a_pair_of_numbers_for_each_dimension_at_most(dimensions):
    mesh = np.arange(np.prod([size for size, _ in dimensions])).reshape([size for size, _ in dimensions])
    ranks = mesh[tuple(slice(None) if spans else -1 for _, spans in dimensions)].ravel().tolist()
    first, shape = as_slice(ranks)
    assert list(from_slice(first, shape)) == ranks
    assert len(shape) <= max(sum(spans for _, spans in dimensions), 1)
