"""`rankwise doctor`: what is installed, found and chosen, and why."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from rankwise.cli._checkup.diagnosis import diagnose

_MARKS = {"passed": "ok", "failed": "FAILED", "not run": "not run"}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwise doctor", description="Show what is installed, found and chosen, and why."
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also run the conformance suite and checks of the logger on the hardware present",
    )
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")
    options = parser.parse_args(argv)

    report = diagnose()
    if options.check:
        from rankwise.cli._checkup.job import run_checks

        report["check"] = run_checks(report["choice"])
    print(json.dumps(report, indent=2) if options.json else "\n".join(_lines(report)))
    failed = report["choice"]["name"] is None or (options.check and not report["check"]["passed"])
    return int(failed)


def _section(title: str, rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    """Plain text in columns, so that it survives being pasted. The last column is wrapped."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][:-1]
    columns = min(shutil.get_terminal_size((160, 0)).columns, 160)
    yield title
    for *cells, text in table:
        start = "  " + "".join(f"{cell:<{width}}  " for cell, width in zip(cells, widths, strict=True))
        shown = text if text.isprintable() else ascii(text)
        room = max(columns - len(start), 30)
        first, *rest = textwrap.wrap(shown, room, break_long_words=False, break_on_hyphens=False) or [""]
        yield (start + first).rstrip()
        yield from (" " * len(start) + line for line in rest)
    yield ""


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def finding(entry: dict[str, Any]) -> tuple[str, str, str]:
        return entry["name"], "found" if entry["available"] else "not found", entry["reason"]

    yield from _section("Versions", report["versions"].items())
    yield from _section("Accelerators, in the order of detection", map(finding, report["accelerators"]))
    yield from _section("Backends", map(finding, report["backends"]))
    variables = [(f"{name}={value}",) for name, value in report["variables"].items()]
    yield from _section("Variables", [*variables, (report["placement"],)])
    if report["problems"]:
        yield from _section("Problems", [(problem,) for problem in report["problems"]])
    choice = report["choice"]
    if choice["name"] is None:
        yield "Chosen: nothing."
    else:
        over = f", over {choice['backend']}" if choice["backend"] else ""
        yield f"Chosen: {choice['name']}{over}, because {choice['reason']}."
    if check := report.get("check"):
        yield ""
        rows = [(entry["name"], _MARKS[entry["status"]], entry["detail"]) for entry in check["checks"]]
        yield from _section(f"Checks, on {check['ranks']} rank{'' if check['ranks'] == 1 else 's'}", rows)
        if check["output"]:
            yield from ("The ranks' last output", textwrap.indent(check["output"], "  "), "")
        yield (
            "All checks passed."
            if check["passed"]
            else "Some checks failed. Put all of this in a bug report."
        )
