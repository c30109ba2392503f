"""How many cores a rank's host has for the job, and how many threads the job runs on them."""

from typing import NamedTuple

import numpy as np

from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.profile import Values


class Load(NamedTuple):
    cores: int
    ranks: int
    threads: int
    """Of all those ranks together. A rank on a device keeps one busy."""
    workers: int

    @property
    def spare(self) -> int:
        """Cores for more workers. All but one of a rank's threads are idle while it waits for its loader."""
        return self.cores - self.ranks - self.workers


def load_of(ledger: Ledger, row: int) -> Load | None:
    """None if the logs do not tell."""
    host = ledger.job.logs[ledger.positions[row]].identity.host
    ranks = [log.profile.facts for log in ledger.job.logs if log.profile and log.identity.host == host]
    mask = 0
    for facts in ranks:
        mask |= (
            int(text, 16)
            if set(text := str(facts.get("core_mask", "0"))) <= set("0123456789abcdef") and text
            else 0
        )
    if not mask:
        return None
    cores = min(mask.bit_count(), max(round(number(ranks[0], "core_quota")), 0) or mask.bit_count())
    threads = sum(1 if ledger.on_device else int(number(facts, "threads")) or 1 for facts in ranks)
    return Load(cores, len(ranks), threads, sum(int(number(facts, "workers")) for facts in ranks))


def computing(ledger: Ledger, ns: Values) -> dict[str, Values]:
    """The host's work in the model's phases, by account.

    The waiting for a core goes with the work that waits, and a device idles meanwhile.
    """
    waits = np.clip(ledger.ns["cpu"] * ns / np.maximum(ledger.busy, 1), 0, ns)
    idle = np.clip(ledger.ns["idle"], 0, ns - waits)
    return {
        "compute": np.minimum(ns - waits - idle, ledger.ns["compute"].clip(0)),
        "cpu": waits,
        "idle": idle,
    }


def number(facts: dict[str, float | str], name: str) -> float:
    return value if isinstance(value := facts.get(name), int | float) else 0
