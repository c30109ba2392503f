"""Where a watch writes: the live view or plain lines, and the file for Prometheus."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rankwise._common import words
from rankwise._common.errors import InputError
from rankwise.cli._watch.monitor import State
from rankwise.cli._watch.news import News
from rankwise.logging._model.summary import Summary, plain
from rankwise.logging._render.live import live_view
from rankwise.logging._render.output import write_whole

_REDRAW_SECONDS = 2.0
_METRICS_SECONDS = 5.0


def as_json(summary: Summary) -> str:
    return json.dumps(plain(summary), allow_nan=False)


def _stamped(line: str) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}"


class Lines:
    """A line for each piece of news. What the watch itself is waiting for goes to standard error."""

    def __init__(self, log_dir: Path, as_json: bool) -> None:
        self._log_dir, self._as_json, self._remark = log_dir, as_json, ""

    def show(self, state: State, news: News | None, waiting: str) -> None:
        if news:
            lines = [as_json(news.summary)] if self._as_json else map(_stamped, news.lines())
            encoding = sys.stdout.encoding or "utf-8"
            print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
        if (remark := _remark(self._log_dir, state, waiting)) and remark != self._remark:
            print(f"rankwise watch: {words.printable(remark)}", file=sys.stderr, flush=True)
        self._remark = remark


class Screen:
    """The live view. News is printed above it, so that a hang that has passed stays in the scrollback."""

    def __init__(self, log_dir: Path, live: Live) -> None:
        self._log_dir, self._live = log_dir, live
        self._drawn: object = None
        self._drawn_at = 0.0

    def show(self, state: State, news: News | None, waiting: str) -> None:
        remark, console = _remark(self._log_dir, state, waiting), self._live.console
        for line in news.lines() if news else ():
            console.print(Text(_stamped(line), "dim"), soft_wrap=True)
        shown = state.analyses, remark, console.size
        if news or shown != self._drawn or time.monotonic() >= self._drawn_at + _REDRAW_SECONDS:
            self._drawn, self._drawn_at = shown, time.monotonic()
            self._live.update(live_view(state.summary, state.trend, remark, console), refresh=True)


def _remark(log_dir: Path, state: State, waiting: str) -> str:
    if not state.error:
        pulse, is_running = state.pulse, state.summary and state.summary.status == "running"
        is_silent = is_running and pulse and pulse.ended and pulse.quiet_seconds  # 0 once ranks have exited
        return "No rank is writing its log any more." if is_silent else waiting
    if state.summary:
        return f"The job's state is unknown. {state.error}"
    if not log_dir.exists():
        return f"Waiting for a job with RANKWISE_LOG_DIR={log_dir}, a folder that does not exist yet."
    return f"Waiting for a job. {state.error}"


@contextlib.contextmanager
def open_display(log_dir: Path, *, as_json: bool) -> Iterator[Lines | Screen]:
    console = Console(highlight=False)
    if as_json or not sys.stdout.isatty() or console.is_dumb_terminal:
        yield Lines(log_dir, as_json)
    else:
        with Live(console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
            yield Screen(log_dir, live)


def _gist(state: State) -> object:
    summary = state.summary
    return state.analyses, state.ended, state.error, summary and (summary.status, len(summary.problems))


class MetricsFile:
    """A file that cannot be written is an error at the start. Later it does not end the watch."""

    def __init__(self, path: Path, log_dir: Path) -> None:
        if path.suffix != ".prom":
            print(f"rankwise watch: node_exporter ignores {path}: end its name in .prom.", file=sys.stderr)
        self._path, self._log_dir, self._error = path, log_dir.absolute(), ""
        self._write(State())

    def update(self, state: State) -> None:
        if _gist(state) != _gist(self._written) or time.monotonic() >= self._written_at + _METRICS_SECONDS:
            try:
                self._write(state)
                self._error = ""
            except InputError as error:
                if str(error) != self._error:
                    print(f"rankwise watch: {error} The watch goes on.", file=sys.stderr)
                self._error = str(error)

    def _write(self, state: State) -> None:
        from rankwise.logging._render.prometheus import metrics

        self._written, self._written_at = state, time.monotonic()
        summary = None if state.error else state.summary
        write_whole(self._path, [metrics(self._log_dir, summary, state.trend, ended=state.ended)])
