from unittest import mock

import pytest

import rankwise.comm as dist
from rankwise.testing import check_backend


def test_gloo_passes(ranks):
    assert ranks(3).run(check_backend) == [None] * 3


def test_one_ranks_wrong_element_is_named_on_every_rank(ranks):
    def exercise():
        real = dist.all_reduce

        def faulty(tensor, *args, **options):
            real(tensor, *args, **options)
            if dist.get_rank() == 1 and len(tensor) > 700:
                tensor[700] += 1

        with (
            mock.patch.object(dist, "all_reduce", faulty),
            mock.patch("rankwise.testing._backend_checks._MILLION", 1000),
            pytest.raises(AssertionError) as raised,
        ):
            check_backend()
        return str(raised.value)

    for message in ranks(2).run(exercise):
        assert (
            "gloo backend broke a promise: all_reduce with SUM of 1000 elements of torch.float32" in message
        )
        assert "at element 700 on rank 1" in message
