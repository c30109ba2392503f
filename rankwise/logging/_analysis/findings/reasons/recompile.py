"""torch.compile keeps compiling after warmup."""

import re

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.hosts import number
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

_SIZE = re.compile(r"tensor '(.+?)' (size|stride) mismatch at index (\d+)")
_VALUE = re.compile(r"^[\d/]+: ([\w.\[\]']+) == [-\d.e]+$")


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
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
