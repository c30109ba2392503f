"""The object behind `rankwise.comm.comms_logger`: its settings, and questions about this rank's log."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from rankwise.logging._analysis.groups import group_rows
from rankwise.logging._analysis.overall import Digest, of_logs
from rankwise.logging._analysis.rows import Row, call_rows, rows_of
from rankwise.logging._analysis.steps import per_step
from rankwise.logging._model.records import UNTIMED_BUCKET, RankLog
from rankwise.logging._model.runtime import Alone, Runtime
from rankwise.logging._model.settings import DEFAULT_WINDOW, Settings
from rankwise.logging._model.summary import Metadata, Summary, plain
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._render.terminal import print_summary


class CommsLogger:
    """One process's communication log. The one in use is `rankwise.comm.comms_logger`."""

    # Without slots, `comms_logger.enabled = True` would be accepted and do nothing.
    __slots__ = ("_accumulator", "_recorder", "_runtime", "_settings")

    def __init__(self) -> None:
        self._settings = Settings()
        self._recorder = Recorder(DEFAULT_WINDOW)
        self._runtime: Runtime = Alone()
        self._accumulator = self._recorder.open_accumulator()

    @classmethod
    def _attached(cls, recorder: Recorder, runtime: Runtime) -> "CommsLogger":
        logger = cls()
        logger._recorder, logger._runtime, logger._accumulator = (
            recorder,
            runtime,
            recorder.open_accumulator(),
        )
        return logger

    def _apply(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder.resize(settings.window)
        self._runtime.follow(settings)

    def start_profiling_comms(self) -> None:
        """Log every call while logging is enabled: the same as `configure(prof_all=True)`."""
        self._apply(dataclasses.replace(self._settings, prof_all=True))

    def stop_profiling_comms(self) -> None:
        """Log only the calls that are asked for: the same as `configure(prof_all=False)`."""
        self._apply(dataclasses.replace(self._settings, prof_all=False))

    def start_profiling_op(self, names: str | Iterable[str]) -> None:
        """Add operations or `log_name`s to `prof_ops`."""
        from rankwise.logging._model import config

        wanted = self._settings.prof_ops | config.names(names, "start_profiling_op()")
        self._apply(dataclasses.replace(self._settings, prof_ops=wanted))

    def stop_profiling_op(self, names: str | Iterable[str]) -> None:
        """Take operations or `log_name`s out of `prof_ops`."""
        from rankwise.logging._model import config

        wanted = self._settings.prof_ops - config.names(names, "stop_profiling_op()")
        self._apply(dataclasses.replace(self._settings, prof_ops=wanted))

    def reset_data(self) -> None:
        """Start the summary afresh. Log files keep the whole run."""
        self._runtime.poll()
        with self._recorder.lock:
            self._recorder.close_accumulator(self._accumulator)
            self._accumulator = self._recorder.open_accumulator()

    def has_data(self) -> bool:
        """Whether any call has been logged since the last reset."""
        return self.get_total_operations() > 0

    def get_total_operations(self) -> int:
        """How many calls have been logged since the last reset, unfinished ones included."""
        return self._recorder.count() - self._accumulator.first_call

    def get_operation_names(self) -> list[str]:
        """The names of the summary's rows."""
        return self._recorder.names_in(self._accumulator)

    def get_operation_summary(self, name: str) -> dict[int, dict[str, Any]] | None:
        """The summary's rows for one name, by size; None if nothing was logged under it."""
        rows: dict[str, Any] = plain(call_rows(row for row in _rows(self._snapshot()) if row.name == name))
        return rows.get(name)

    def get_raw_data(self) -> dict[str, dict[int, list[Any]]]:
        """`{name: {bytes: [count, latencies in ms, algbws, busbws]}}`. The lists cover the window alone."""
        raw: dict[str, dict[int, list[Any]]] = {}
        for row in _rows(self._snapshot()):
            calls = row.singles[row.singles["bucket"] != UNTIMED_BUCKET]
            lists = (calls["latency"] / 1e6).tolist(), calls["tput"].tolist(), calls["busbw"].tolist()
            raw.setdefault(row.name, {})[row.size] = [row.count, *lists]
        return raw

    def log_all(self, print_log: bool = True, show_straggler: bool = False, return_dict: bool = False) -> Any:
        """What `rankwise.comm.log_summary` does."""
        if show_straggler:
            from rankwise.logging._comparison import compare

            summary = compare(self._runtime, self._snapshot, _summarize)
        else:
            summary = _summarize(self._snapshot())
        if print_log and summary.metadata.rank == 0:
            try:
                print_summary(summary, self._settings)
            except (OSError, ValueError) as error:
                logging.getLogger("rankwise").warning(
                    "rankwise: the summary could not be printed (%r).", error
                )
        return plain(summary) if return_dict else None

    def _snapshot(self, window: bool = True) -> RankLog:
        self._runtime.poll()
        return self._recorder.snapshot(self._accumulator, self._runtime.identity(), window=window)


def _summarize(log: RankLog) -> Summary:
    metadata = Metadata(**vars(log.identity), timestamp=datetime.now().astimezone().isoformat())
    return Summary(
        **of_logs([log], [Digest.of(log)]),
        summary=call_rows(_rows(log)),
        steps=per_step(log),
        groups=group_rows([log]),
        metadata=metadata,
    )


def _rows(log: RankLog) -> Iterator[Row]:
    return rows_of(log.bins, log.calls, log.names, log.groups)
