"""Keeps one rank's log files under a second behind, from a thread of its own.

The files are written, not mapped: a full disk or a truncated file under a mapping would kill the process.
"""

import dataclasses
import logging
import os
import struct
import threading
import time
import weakref
from pathlib import Path

from rankwise import _process
from rankwise.logging._model.records import RECORD, Call, Identity, RankLog, Table, encode_call
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.format import (
    HEADER,
    LATEST_AT,
    MAGIC,
    RING_AT,
    VERSION,
    encode_state,
    table_text,
)

_PERIOD_SECONDS = 0.7
_MAX_UNTALLIED = 512  # storing this many records costs less than adding a few to the totals
_LEAST_PAUSE_SECONDS = 0.02
_QUIET_NS = 1_000_000_000
_TIMEOUT_SECONDS = 10.0  # with a disk that does not answer
_BRIEF_NS = 20_000  # no call of gloo's between two processes is as quick


class LogWriter:
    def __init__(
        self,
        log_dir: Path,
        run: str,
        recorder: Recorder,
        identity: Identity,
        capacity: int,
    ) -> None:
        self.log_dir = log_dir
        self._ring, self._state, self._draft = (
            log_dir / run / f"rank{identity.rank}.{suffix}" for suffix in ("calls", "json", "draft")
        )
        self._recorder, self._identity, self._capacity = recorder, identity, capacity
        self._accumulator, self._taken = recorder.open_accumulator(), recorder.finished
        self._written = 0
        self._descriptor: int | None = None
        self._process: dict[str, object] = {}
        self._on_local_disk = self._warned = False
        self._notes_starts = False
        self._previous: Call | None = None
        self._last_start = time.perf_counter_ns()
        self._exit_info: tuple[tuple[str, ...], str] | None = None
        self._wake, self._first_flush = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankwise-log-writer", daemon=True)
        self._thread.start()
        self._first_flush.wait(_TIMEOUT_SECONDS)

    def note_start(self, call: Call) -> None:
        """Write a call's start at once. gloo answers a size mismatch by aborting, with no time for a flush.

        A group that is too quick to be gloo's is spared the cost, and a network's disk is never waited for.
        """
        previous, self._previous = self._previous, call
        if previous and 0 < previous.end < previous.start + _BRIEF_NS and previous.group == call.group:
            return
        if self._notes_starts and self._descriptor is not None:
            try:
                os.pwrite(self._descriptor, encode_call(call), LATEST_AT)
            except (OSError, struct.error):
                self._notes_starts = False

    def flush_now(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._exit_info = _process.fatal_exception()
        self._wake.set()
        self._thread.join(_TIMEOUT_SECONDS)
        self._recorder.close_accumulator(self._accumulator)

    def _run(self) -> None:
        while True:
            exit_info = self._exit_info
            try:
                self._flush(exit_info)
            except Exception as error:
                self._warn_once(error)
            self._first_flush.set()
            if exit_info is not None:
                return
            began = time.monotonic()
            self._wake.wait(_PERIOD_SECONDS)
            if self._exit_info is None:
                time.sleep(max(0, began + _LEAST_PAUSE_SECONDS - time.monotonic()))
            self._wake.clear()

    def _warn_once(self, error: Exception) -> None:
        """Once. Writing is tried again each period, since a disk that is full now may not stay so."""
        if not self._warned:
            self._warned = True
            logging.getLogger("rankwise").warning(
                "rankwise: rank %d cannot write its log in %s (%s). Training goes on without it.",
                self._identity.rank,
                self.log_dir,
                getattr(error, "strerror", None) or repr(error),
            )

    def _flush(self, exit_info: tuple[tuple[str, ...], str] | None) -> None:
        descriptor = self._open() if self._descriptor is None else self._descriptor
        recorder, spare = self._recorder, _MAX_UNTALLIED if exit_info is None else 0
        with recorder.lock:
            log = recorder.snapshot(self._accumulator, self._identity, window=False, spare=spare)
            finished, untallied = recorder.finished, recorder.untallied()
            records = recorder.latest(min(finished - self._taken, self._capacity))
        self._append(descriptor, self._own(records))
        self._taken = finished
        for calls in (records, log.calls):
            self._last_start = int(calls["issued"].max(initial=self._last_start))
        if exit_info is not None:
            log = dataclasses.replace(log, status="exited", stack=exit_info[0], error=exit_info[1])
        elif log.taken_at - self._last_start >= _QUIET_NS:
            log = dataclasses.replace(log, stack=_process.main_stack())
        self._replace_state(log, self._own(untallied))
        self._notes_starts = self._on_local_disk and exit_info is None

    def _own(self, records: Table) -> Table:
        """Those that began in this run."""
        return records.compress(records["issued"] >= self._accumulator.since)

    def _open(self) -> int:
        self._ring.parent.mkdir(parents=True, exist_ok=True)
        self._process = _process.describe()
        self._on_local_disk = _process.is_local(self._ring.parent)
        descriptor = os.open(self._ring, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        # Closed with this object and no sooner, so that a late `note_start` cannot hit a reused descriptor.
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._descriptor = descriptor
        _write(descriptor, bytes(RING_AT), 0)
        return descriptor

    def _append(self, descriptor: int, records: Table) -> None:
        """The header announces the slots first, so that a reader knows which ones it may have seen torn."""
        total = self._written + len(records)
        _write(descriptor, HEADER.pack(MAGIC, VERSION, self._identity.rank, self._capacity, total), 0)
        first = self._written % self._capacity
        head, tail = records[: self._capacity - first], records[self._capacity - first :]
        _write(descriptor, head.tobytes(), RING_AT + first * RECORD.itemsize)
        _write(descriptor, tail.tobytes(), RING_AT)
        self._written = total
        if not self._on_local_disk:
            os.close(os.dup(descriptor))  # NFS shows writes to other hosts only once a descriptor is closed

    def _replace_state(self, log: RankLog, untallied: Table) -> None:
        extra = {"process": self._process, "written": self._written, "untallied": table_text(untallied)}
        try:
            with open(self._draft, "wb") as file:
                file.write(encode_state(log, **extra))
            os.replace(self._draft, self._state)
        except OSError:
            self._draft.unlink(missing_ok=True)
            raise


def _write(descriptor: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
