"""A host's ranks and workers run more threads than it has cores."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.hosts import load_of
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def claims(ledger: Ledger) -> Iterator[Claim]:
    """A thread also spins while the others of its team have no core, which looks like computing."""
    waits, compute = np.maximum(ledger.ns["cpu"], 0), np.maximum(ledger.ns["compute"], 0)
    load = load_of(ledger, int(waits.sum(axis=1).argmax()))
    if (load and load.threads > load.cores) or (load and load.workers > load.cores):
        is_crowded = waits.sum(axis=1, keepdims=True) >= thresholds.NOISE_SHARE * ledger.lengths.sum()
        spinning = compute * waits / np.maximum(waits + compute, 1) * (load.threads > load.ranks)
        if is_crowded.any():
            yield claim_on(
                "cpu", {"cpu": waits * is_crowded, "compute": spinning * is_crowded}, is_bound=True
            )


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if (load := load_of(ledger, claim.rows[0])) is None:
        return None
    if load.workers > load.cores:
        advice = f"Lower {setting(ledger, 'workers')} to {max(load.cores // load.ranks - 1, 0)}."
    elif load.ranks > load.cores:
        advice = "Run fewer ranks on the host."
    else:
        each = max((load.cores - load.workers) // load.ranks, 1)
        advice = f"Set OMP_NUM_THREADS={each}, and give torch.set_num_threads no more than that."
    workers = f" and {load.workers:,} loader workers" * bool(load.workers)
    activity = f"for a core, since the job runs {load.threads:,} threads{workers} on {load.cores:,} cores"
    return Reason(activity, advice, {**load._asdict()})
