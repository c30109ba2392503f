from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from rankwise.comm._store import fresh_prefix


def test_each_attempt_shares_an_empty_store_even_after_ranks_died_while_joining():
    store = HashStore()
    for attempt in range(3):
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(lambda rank: fresh_prefix(store, rank, 3, 60, TimeoutError), (2, 1, 0)))
        assert not any(part.check(["address"]) for part in parts)
        parts[0].set("address", str(attempt))
        assert [int(part.get("address")) for part in parts] == [attempt] * 3
        with pytest.raises(TimeoutError, match=r"\[0\]"):  # its request stays in the store
            fresh_prefix(store, 1, 3, 0.01, TimeoutError)
        with pytest.raises(TimeoutError, match=r"\[1, 2\]"):
            fresh_prefix(store, 0, 3, 0.01, TimeoutError)
