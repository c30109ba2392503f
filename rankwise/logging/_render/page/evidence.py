"""A finding's evidence as labels and figures. A key's name says its unit."""

import re

from rankwise._common import words
from rankwise.logging._model.summary import Finding

_LABELS = {
    "lost_s": "time lost",
    "ms_per_step": "per step",
    "stop_ms": "each stop",
    "bytes_per_step": "growth in each step",
    "limit_in_s": "limit reached in",
}
_NANOSECONDS = {"s": 1e9, "ms": 1e6, "us": 1e3, "ns": 1}
_UNIT = re.compile(r"(?:^|_)(s|ms|us|ns|bytes|share)(?=_per_|$)")


def evidence_of(finding: Finding) -> list[tuple[str, str]]:
    """Flags are left out, since the finding's message has them, and so is a cost of nothing."""
    return [
        _entry(key, value)
        for key, value in finding.evidence.items()
        if not isinstance(value, bool) and (value or key != "lost_s")
    ]


def _entry(key: str, value: float | str) -> tuple[str, str]:
    found = (
        None
        if isinstance(value, str) or "_per_s" in f"{key}_".replace("_per_step", "")
        else _UNIT.search(key)
    )
    unit = found[1] if found else ""
    label = _LABELS.get(key) or (_UNIT.sub("", key) if found else key).replace("_", " ").strip() or key
    if isinstance(value, str):
        return label, words.printable(value)
    if unit in _NANOSECONDS:
        ns = value * _NANOSECONDS[unit]
        return label, f"{ns / 1e9:.1f} s" if 1e9 <= ns < 1e11 else words.duration(ns)
    if unit == "bytes":
        return label, words.size(round(value))
    if unit == "share":
        return f"{label} share", f"{value:.0%}"
    return label, f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
