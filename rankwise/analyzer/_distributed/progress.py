"""The map's progress: the ranks periodically exchange their counts, and the root draws a bar."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress as bar
from rich.console import Console

from rankwise.analyzer._distributed.communicator import Communicator

Report = Callable[[int], None]  # called with the number of samples done so far; raises to stop the map

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30.0
_SYNC_SECONDS = (1.0, 60.0)  # the shortest and longest interval between two syncs
_REPORTS_PER_SYNC = 30  # a sync waits for at most one batch, so this bounds its overhead


@contextlib.contextmanager
def track_progress(comm: Communicator, total: int) -> Iterator[Report]:
    """Yield the map's `Report`, and at the end of the block wait for the other ranks' maps.

    The ranks sync every few seconds, so a failure soon stops them all, and a rank that finishes hours before
    another does not wait in a single collective until the process group times out.
    """
    with contextlib.closing(_Display(total, comm.is_root)) as display, comm.propagate_errors():
        tracker = _Tracker(comm, display)
        yield tracker.report
        while not tracker.sync(finished=True):
            pass


class _Tracker:
    def __init__(self, comm: Communicator, display: "_Display") -> None:
        self._comm, self._display = comm, display
        self._own = self._others = self._reports = 0
        self._synced_at, self._interval = time.monotonic(), _SYNC_SECONDS[0]

    def report(self, done: int) -> None:
        self._own = done
        self._reports += 1
        if time.monotonic() - self._synced_at >= self._interval:
            self.sync(finished=False)
        self._display.show(done + self._others)

    def sync(self, *, finished: bool) -> bool:
        """Exchange the counts, and agree on the next interval. Returns whether every rank has finished."""
        pace = 0.0 if finished else (time.monotonic() - self._synced_at) / self._reports
        counts, paces, ends = zip(*self._comm.all_gather([self._own, pace, finished]), strict=True)
        shortest, longest = _SYNC_SECONDS
        self._interval = min(max(shortest, max(paces) * _REPORTS_PER_SYNC), longest)
        self._synced_at, self._reports, self._others = time.monotonic(), 0, sum(counts) - self._own
        self._display.show(sum(counts))
        return all(ends)


class _Display:
    """A bar on standard error: redrawn on a terminal, and an occasional line in a log."""

    def __init__(self, total: int, visible: bool) -> None:
        console = Console(stderr=True)
        self._visible, self._live = visible, console.is_terminal or console.is_jupyter
        self._progress = bar.Progress(
            "Analyzing",
            bar.BarColumn(bar_width=20),
            bar.TaskProgressColumn(),
            "{task.completed:,}/{task.total:,} samples",
            bar.TimeElapsedColumn(),
            bar.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # its thread could hold a lock while the workers are forked
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", total=total)
        self._period = _REDRAW_SECONDS if self._live else _LOG_SECONDS
        self._done, self._drawn = 0, time.monotonic()
        if visible and self._live:
            self._progress.start()

    def show(self, done: int) -> None:
        self._done = done
        if self._visible and time.monotonic() - self._drawn >= self._period:
            self._draw()

    def close(self) -> None:
        if self._visible:
            self._draw()
            if self._live:
                self._progress.stop()

    def _draw(self) -> None:
        self._progress.update(self._task, completed=self._done, refresh=self._live)
        if not self._live:
            self._progress.console.print(self._progress.get_renderable())
        self._drawn = time.monotonic()
