"""`rankwise watch`: follows a job until it ends, and says when it hangs or slows down."""

import argparse
import contextlib
import signal
import sys
import threading
import time
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise.cli._report import _seconds
from rankwise.cli._watch.hooks import Hooks
from rankwise.cli._watch.monitor import Monitor, State
from rankwise.cli._watch.news import Announcer, News
from rankwise.cli._watch.outputs import MetricsFile, as_json, open_display
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._storage.format import RUN_NAME

# How long to wait for a new run once the newest has ended.
_AFTER_FINISH_SECONDS = 3.0  # a program may start a second process group
_AFTER_FAILURE_SECONDS = 30.0  # a launcher may restart the job
_AFTER_OLD_RUN_SECONDS = 15.0  # the folder may be in use again, by a job that is still importing torch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankwise watch",
        description="Follow a job run with RANKWISE_LOG_DIR=DIR until it ends, and say when it hangs or "
        "slows down. In a terminal this is a live view; otherwise it prints a line when something changes.",
    )
    add = parser.add_argument
    add("log_dir", metavar="DIR", help="the job's log folder, which need not exist yet")
    add(
        "--fail-on",
        choices=("problem", "finding"),
        help="exit with 3 at the first problem or, with `finding`, at the first problem or finding",
    )
    add(
        "--exec",
        metavar="COMMAND",
        help="a shell command to run on each new problem or finding, with the summary as JSON on its input",
    )
    add(
        "--prometheus",
        metavar="FILE",
        type=Path,
        help="keep metrics in FILE, for node_exporter's textfile collector",
    )
    add("--json", action="store_true", help="print the summary as one line of JSON when something changes")
    add(
        "--stuck-after",
        metavar="SECONDS",
        type=_seconds,
        default=STUCK_AFTER_SECONDS,
        help="how long a call must be unfinished to count as stuck (default: %(default)g)",
    )
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.exec is not None and not options.exec.strip():
        parser.error("--exec needs a command, such as 'cat > alert.json'")
    if not options.log_dir:
        parser.error("DIR is empty: name the job's log folder")
    log_dir = Path(options.log_dir).expanduser()
    if file := next((path for path in (log_dir, *log_dir.parents) if path.is_file()), None):
        raise InputError(f"{file} is a file. Name the folder that the job has as RANKWISE_LOG_DIR.")
    metrics = options.prometheus and MetricsFile(options.prometheus.expanduser(), log_dir)
    hooks, announcer, ending = Hooks(options.exec), Announcer(), _Ending(log_dir)
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(contextlib.closing(Monitor(log_dir, options.stuck_after)))
        if threading.current_thread() is threading.main_thread():  # the live view must restore the cursor
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        display = stack.enter_context(open_display(log_dir, as_json=options.json))
        held: News | None = None
        while True:
            state = monitor.next()
            news, waiting = announcer.news(state), ending.follow(state)
            is_over = ending.is_over
            display.show(state, news, "" if is_over else waiting)
            if metrics:
                metrics.update(state)
            # What an earlier job left in the folder must not cancel the one that is starting.
            if ending.is_old_run:
                held = news or held
                news = held if is_over else None
            if news and options.exec and (news.problems or news.findings):
                hooks.start(as_json(news.summary))
            hooks.reap()
            if (fails := _fails(options.fail_on, news)) or is_over:
                hooks.finish()
                return 3 if fails else 0


def _fails(fail_on: str | None, news: News | None) -> bool:
    if fail_on is None or news is None:
        return False
    return bool(news.problems or (fail_on == "finding" and news.findings))


class _Ending:
    """Decides when the job is over: its newest run has ended, and no other has followed for a while."""

    def __init__(self, log_dir: Path) -> None:
        self._is_one_run = bool(RUN_NAME.fullmatch(log_dir.resolve().name))
        self._is_first = True
        self._old_run: Path | None = None
        self._ended_at: float | None = None
        self.is_old_run = self.is_over = False

    def follow(self, state: State) -> str:
        """What the watch is waiting for, if the run has ended."""
        pulse = state.pulse
        ended_run = pulse.folder if pulse and pulse.ended else None
        self._old_run = ended_run if self._is_first or ended_run == self._old_run else None
        self._is_first, self.is_old_run = False, self._old_run is not None
        if not (state.ended and state.summary):
            self._ended_at = None
            return ""
        self._ended_at = self._ended_at or time.monotonic()
        if self.is_old_run:
            seconds, text = (
                _AFTER_OLD_RUN_SECONDS,
                "This run had already ended. Waiting {:g} s for a new one.",
            )
        elif state.summary.status == "finished":
            seconds, text = _AFTER_FINISH_SECONDS, ""
        else:
            seconds, text = _AFTER_FAILURE_SECONDS, "Waiting {:g} s for the job to restart."
        self.is_over = self._is_one_run or time.monotonic() >= self._ended_at + seconds
        return text.format(seconds)
