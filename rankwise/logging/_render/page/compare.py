"""The page that compares two runs."""

from typing import Any

import numpy as np

from rankwise.logging._analysis.compare.comparison import Comparison
from rankwise.logging._analysis.compare.measurement import Measurement
from rankwise.logging._render import comparison
from rankwise.logging._render.page.document import document

_STATUS = {"noise": "within the noise", "unknown": "cannot tell"}


def _figures(name: str, run: Measurement) -> dict[str, Any]:
    accounts = run.accounts
    parts = {"periodic": 0.0}
    for (account, is_periodic), ms in comparison.account_means(run).items():
        label = "periodic" if is_periodic else comparison.account_name(account, False)
        parts[label] = parts.get(label, 0) + ms
    parts["periodic"] = parts.pop("periodic")
    return {
        "name": name,
        "mean": run.step_ms,
        "parts": {label: ms for label, ms in parts.items() if ms > 0} or {"step": run.step_ms},
        "steps": np.cumsum(accounts.steps).tolist() if accounts else [],
        "times": accounts.times_ms.round(3).tolist() if accounts else [],
    }


def render_comparison(found: Comparison) -> str:
    runs = {"before": found.before, "after": found.after}
    data = {"runs": [_figures(name, run) for name, run in runs.items() if run.step_ms]}
    style: str = found.verdict
    status = _STATUS.get(style, style)
    if found.after.is_broken:
        style, status = "failed", f"the run after {comparison.standing(found.after)}"
    elif found.before.is_broken and found.verdict == "faster":
        style = "unknown"
    return document(
        "compare",
        data,
        runs=runs,
        verdict=style,
        status=status,
        moved=comparison.moved(found),
        by_samples=bool(found.scale),
        headline=comparison.headline(found),
        findings=list(comparison.findings(found)),
        notes=list(comparison.notes(found)),
        sheets=list(comparison.sheets(found)),
    )
