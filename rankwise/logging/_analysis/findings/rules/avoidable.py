"""Accounts that could be zero, an idle device, evaluation that could be shared, and other code."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings import idle
from rankwise.logging._analysis.findings.claim import Claim, cause_of, claim_on, main_rows, placed
from rankwise.logging._analysis.ledger.ledger import Ledger

_LEAST_SHARES = {
    "input": thresholds.FINDING_SHARE,
    "gc": thresholds.FINDING_SHARE,
    "checkpoint": thresholds.FINDING_SHARE,
    "compile": thresholds.FINDING_SHARE,
    "cpu": thresholds.WORK_SHARE,
}


def could_be_zero(ledger: Ledger) -> Iterator[Claim]:
    """Compiling once or twice after warmup, as for the first evaluation, cannot be avoided."""
    for account, share in _LEAST_SHARES.items():
        cut = np.maximum(ledger.ns[account], 0)
        is_there = cut.max(axis=0) > thresholds.PEER_SHARE * ledger.step_ns
        if cut.any() and (account != "compile" or is_there.sum() >= thresholds.MIN_REPEATS):
            is_stops = ledger.steps[is_there].sum() < ledger.steps.sum() / 2
            rows = main_rows(cut.sum(axis=1))
            yield Claim(cause_of(account), account, cut, rows, "nothing", share, is_stops=bool(is_stops))


def idle_device(ledger: Ledger) -> Iterator[Claim]:
    """In the model's phases. A line of the model's that sleeps is a finding of its own."""
    left = ledger.ns["idle"].clip(0)
    is_idle = idle.is_large(ledger, left.sum(axis=1), thresholds.IDLE_SHARE)
    if not is_idle.any():
        return
    sleeps = [idle.by_line(ledger, row, "asleep").total() * own for row, own in enumerate(is_idle)]
    if (asleep := idle.spread(left, np.array(sleeps, float))).any():
        claim = claim_on("idle", {"idle": asleep}, label="asleep")
        yield replace(claim, where=ledger.hottest("asleep", claim.rows.tolist()))
    if idle.is_large(ledger, (left - asleep).sum(axis=1), thresholds.IDLE_SHARE).any():
        yield claim_on("idle", {"idle": left - asleep})


def idle_between_phases(ledger: Ledger) -> Iterator[Claim]:
    """What `other_code` leaves: no line is known, or the time is spread over many."""
    left = idle.idle_in_other(ledger)
    if (
        ledger.sum_of(("compute",)).any()
        and idle.is_large(ledger, left.sum(axis=1), thresholds.IDLE_SHARE).any()
    ):
        yield claim_on("idle", {"other": left})


def unshared_evaluation(ledger: Ledger) -> Iterator[Claim]:
    for stage in ledger.sets_of(ledger.layout.stage):
        ns = ledger.ns["evaluation"][stage]
        totals = ns.sum(axis=1)
        if totals.min() < totals.max() / 2:
            cut, rows = placed(ledger, stage, ns - ns.mean(axis=0)), stage[totals > totals.mean()]
            is_stops = bool(ledger.steps[ns.any(axis=0)].sum() < ledger.steps.sum() / 2)
            yield Claim("code", "evaluation", cut, rows, "peers", thresholds.PEER_SHARE, is_stops=is_stops)


def other_code(ledger: Ledger) -> Iterator[Claim]:
    """A line that waits, leaves the device idle or runs on only some ranks is no part of training.

    One that computes may be.
    """
    blocked = (ledger.gauges["blocked"] + idle.idle_in_other(ledger)).sum(axis=1)
    ns, found = np.maximum(ledger.ns["other"], 0), dict[str, dict[int, float]]()
    totals, whole = ns.sum(axis=1), ledger.lengths.sum()
    for row in np.flatnonzero(totals >= thresholds.FINDING_SHARE * whole).tolist():
        samples = Counter[str]()
        for line in ledger.lines(row, "other"):
            samples[line.where] += int(line.ns)
        for where, own in samples.most_common(2):
            found.setdefault(where, {})[row] = own / max(samples.total(), 1)
    for where, parts in found.items():
        rows, part = np.array(list(parts)), np.array(list(parts.values()))
        cut = placed(ledger, rows, ns[rows] * part[:, None])
        amounts = cut.sum(axis=1)
        rows = main_rows(amounts)
        waits = np.median(blocked[rows] / np.maximum(amounts[rows], 1)) >= 0.5
        stage = ledger.layout.stage[ledger.positions[rows[0]]]
        peers = [row for row, at in enumerate(ledger.positions[: 2 * len(rows) + 8]) if at in stage]
        is_theirs = any(where not in {line.where for line in ledger.lines(row)} for row in peers)
        calls_model = any(line.where == where for line in ledger.lines(rows[0], "compute"))
        has_model = ledger.sum_of(("compute", "idle"))[rows[0]].sum() >= thresholds.FINDING_SHARE * whole
        if where and has_model and (waits or is_theirs or not calls_model):
            share = thresholds.FINDING_SHARE if waits or is_theirs else thresholds.WORK_SHARE
            yield Claim("code", "other", cut, rows, "nothing", share, where=where)
