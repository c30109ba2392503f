"""The report as one HTML page that needs no network and runs no script."""

from importlib import resources

from rankwise._errors import SetupError
from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.summary import Summary
from rankwise.logging._render.problems import heading, stack_lines
from rankwise.logging._render.terminal import lead, sheets


def render_page(summary: Summary, analysis: Analysis) -> str:
    try:
        import jinja2

        from rankwise.logging._render import figures
    except ImportError as error:
        raise SetupError(
            f"--html needs {error.name}, from rankwise's `report` extra: pip install jinja2 matplotlib"
        ) from None

    pictures = {}
    if analysis.job.offsets[-1]:
        timeline, tracks = Timeline(analysis.job, analysis.matches), len(figures.tracks_shown(analysis))
        rows = min(1.3 + 0.25 * analysis.job.world_size, 4.2)
        pictures["waits"] = figures.svg(lambda axes: figures.wait_by_rank(axes, analysis), 2.6)
        pictures["heat"] = figures.svg(lambda axes: figures.heat_map(axes, analysis, timeline), rows)
        pictures["calls"] = figures.svg(
            lambda axes: figures.last_calls(axes, analysis, timeline), 1 + tracks / 3.5
        )
    if series := figures.bandwidth_series(summary.summary):
        pictures["bandwidth"] = figures.svg(lambda axes: figures.bandwidth(axes, series), 3)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        **vars(summary),
        notes=summary.notes,
        pictures=pictures,
        sheets=list(sheets(summary)),
        lead=list(lead(summary)),
        heading=heading(summary),
        stack_lines=stack_lines,
    )
