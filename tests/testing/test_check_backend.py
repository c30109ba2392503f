from unittest import mock

import pytest

import rankwise.comm as dist
from support.backend_jobs import check_briefly


def test_gloo_passes(ranks):
    assert ranks(3).run(check_briefly) == [None] * 3


def test_one_ranks_wrong_element_is_named_on_every_rank(ranks):
    def exercise():
        real = dist.all_reduce

        def faulty(tensor, *args, **options):
            real(tensor, *args, **options)
            if dist.get_rank() == 1 and len(tensor) > 700:
                tensor[700] += 1

        with mock.patch.object(dist, "all_reduce", faulty), pytest.raises(AssertionError) as raised:
            check_briefly()
        return str(raised.value)

    for message in ranks(2).run(exercise):
        assert (
            "gloo backend broke a promise: all_reduce with SUM of 5000 elements of torch.float32" in message
        )
        assert "at element 700 on rank 1" in message
