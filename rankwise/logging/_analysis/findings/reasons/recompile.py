"""torch.compile, or the device's own graph compiler, keeps compiling after warmup."""

import re
from collections.abc import Iterator

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.hosts import number
from rankwise.logging._analysis.findings.idle import spread
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

REFINES_OTHERS = True

_SIZE = re.compile(r"tensor '(.+?)' (size|stride) mismatch at index (\d+)")
_VALUE = re.compile(r"^[\d/]+: ([\w.\[\]']+) == [-\d.e]+$")


def claims(ledger: Ledger) -> Iterator[Claim]:
    """The device's compiler runs in the model's phases or between them, and makes some steps longer."""
    counts, ns = (ledger.gauges[name].sum(axis=1) for name in ("graph_compiles", "graph_compile_ns"))
    if (ns := ns * (counts >= thresholds.MIN_REPEATS)).any():
        parts = {}
        for name in ("other", "compute"):
            own = ledger.ns[name]
            parts[name] = spread(own - (own / ledger.steps).min(axis=1, keepdims=True) * ledger.steps, ns)
            ns = ns - parts[name].sum(axis=1)
        compute = parts["compute"] + spread(ledger.ns["compute"] - parts["compute"], ns)
        yield claim_on("compile", {"compute": compute, "other": parts["other"]})


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if claim.reason:
        count = round(ledger.gauges["graph_compiles"][claim.rows[0]].sum())
        activity = f"in the device's graph compiler, which compiled {count:,} more graphs after warmup"
        return Reason(activity, "Pad to a few lengths, so that the same shapes recur.", {"recompiles": count})
    facts = ledger.facts(claim.rows[0])
    if claim.account != "compile" or not (count := int(number(facts, "recompiles"))):
        return None
    where, guard = str(facts.get("recompiled")), str(facts.get("failed_guard"))
    if size := _SIZE.search(guard):
        change, advice = (
            f"the {size[2]} of `{size[1]}` changes in dimension {size[3]}",
            setting(ledger, "fixed shapes"),
        )
    elif value := _VALUE.search(guard):
        change, advice = (
            f"the value of `{value[1]}` changes",
            "Pass it as a tensor, or keep it out of the function",
        )
    else:
        change, advice = f"a guard fails ({guard.partition(': ')[2]})", "Keep what that guard tests the same"
    activity = (
        f"in torch.compile, which compiled {where.rpartition(' in ')[2]} {count:,} more times after warmup"
    )
    evidence = {"function": where, "recompiles": count, "failed_guard": guard}
    return Reason(f"{activity}, since {change}", f"{advice}.", evidence, where)  # type: ignore[arg-type]
