from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import HashStore

from rankwise._errors import SetupError
from rankwise.comm._bootstrap.attempt import store_of_this_attempt


def start(store):
    with ThreadPoolExecutor(3) as pool:
        return list(
            pool.map(lambda rank: store_of_this_attempt(store, rank, 3, timedelta(minutes=1)), (2, 1, 0))
        )


def test_each_attempt_shares_an_empty_store_even_after_ranks_died_while_joining():
    store = HashStore()
    for attempt in range(3):
        parts = start(store)
        assert not any(part.check(["address"]) for part in parts)
        parts[0].set("address", str(attempt))
        assert [int(part.get("address")) for part in parts] == [attempt] * 3
        store.add("rankwise-attempts/questions", 1)
        with pytest.raises(SetupError, match="Only 1 of 3 ranks joined"):
            store_of_this_attempt(store, 0, 3, timedelta(milliseconds=20))
