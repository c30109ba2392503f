"""Telling a restarted job from earlier attempts, whose addresses torchrun's store still holds."""

import time
from datetime import timedelta

from rankwise._errors import SetupError
from rankwise.comm.backends._torch import PrefixStore, Store


def store_of_this_attempt(store: Store, rank: int, world_size: int, timeout: timedelta) -> Store:
    """A part of `store` that no earlier attempt has written to. Every rank must call this.

    TORCHELASTIC_RESTART_COUNT cannot name the part, since each host counts only its own failures.
    """
    desk = PrefixStore("rankwise-attempts", store)
    if rank != 0:
        attempt = int(desk.get(f"answer/{desk.add('questions', 1)}"))
        desk.add(f"joined/{attempt}", 1)
        return PrefixStore(f"attempt-{attempt}", store)

    # Questions that dead ranks left are answered too, which does no harm: only the living join.
    attempt, answered = desk.add("attempts", 1), desk.add("answered", 0)
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + desk.add(f"joined/{attempt}", 0)) < world_size:
        if time.monotonic() > deadline:
            raise SetupError(
                f"Only {joined} of {world_size} ranks joined in {timeout}: see the others' output."
            )
        for question in range(answered + 1, desk.add("questions", 0) + 1):
            desk.set(f"answer/{question}", str(attempt))
            answered = desk.add("answered", 1)
        time.sleep(0.005)
    return PrefixStore(f"attempt-{attempt}", store)
