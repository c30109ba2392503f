"""The page that compares two runs."""

import numpy as np

from rankwise.logging._analysis.compare.comparison import Comparison
from rankwise.logging._model.summary import plain
from rankwise.logging._render import comparison
from rankwise.logging._render.page.document import document

_STATUS = {"noise": "within the noise", "unknown": "cannot tell"}


def render_comparison(found: Comparison) -> str:
    runs = {"before": found.before, "after": found.after}
    data = {
        "runs": [
            {
                "name": name,
                "mean": run.step_ms,
                "phases": plain(run.phases_ms),
                "steps": np.cumsum(run.steps).tolist(),
                "times": run.times_ms.round(3).tolist(),
            }
            for name, run in runs.items()
            if run.step_ms
        ]
    }
    return document(
        "compare",
        data,
        runs=runs,
        verdict=found.verdict,
        status=_STATUS.get(found.verdict, found.verdict),
        headline=comparison.headline(found),
        findings=list(comparison.findings(found)),
        notes=list(comparison.notes(found)),
        sheets=list(comparison.sheets(found)),
    )
