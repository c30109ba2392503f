"""The report as one HTML page that needs no network and runs no script."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

from rankwise._errors import SetupError
from rankwise.logging._analysis import Findings
from rankwise.logging._clocks import Timeline
from rankwise.logging._tables import sheets, stack_lines, step_line


def render_page(summary: Mapping[str, Any], findings: Findings) -> str:
    try:
        import jinja2

        from rankwise.logging import _figures
    except ImportError as error:
        raise SetupError(
            f"--html needs {error.name}, from rankwise's `report` extra: pip install jinja2 matplotlib"
        ) from None

    pictures = {}
    if findings.job.offsets[-1]:
        timeline, tracks = Timeline(findings.job, findings.matches), len(_figures.tracks_shown(findings))
        rows = min(1.3 + 0.25 * findings.job.world_size, 4.2)
        pictures["waits"] = _figures.svg(lambda axes: _figures.wait_by_rank(axes, findings), 2.6)
        pictures["heat"] = _figures.svg(lambda axes: _figures.heat_map(axes, findings, timeline), rows)
        pictures["calls"] = _figures.svg(
            lambda axes: _figures.last_calls(axes, findings, timeline), 1 + tracks / 3.5
        )
    if series := _figures.bandwidth_series(summary["summary"]):
        pictures["bandwidth"] = _figures.svg(lambda axes: _figures.bandwidth(axes, series), 3)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("_page.html").read_text("utf-8"))
    return template.render(
        **summary,
        pictures=pictures,
        sheets=list(sheets(summary)),
        step_line=step_line(summary),
        stack_lines=stack_lines,
    )
