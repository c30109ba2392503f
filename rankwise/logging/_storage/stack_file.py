"""`rank<N>.stacks`: stacks that cannot wait for the rank's writer, or that it cannot see.

The file opens with a slot for each of the data loader's workers. Lines of text follow: call sites that may be
too new for the state, the exception that is ending the process, and what its signals' handlers have written.
"""

import contextlib
import dataclasses
import json
import os
import re
import time
import weakref
import zlib
from pathlib import Path

from rankwise.logging._model.frames import of_user
from rankwise.logging._model.records import MAX_SITES, Frames, RankLog

_SLOTS, _SLOT_BYTES = 16, 2048
_TEXT_AT = _SLOTS * _SLOT_BYTES
_MAX_BYTES = 2**21
_FRESH_NS = 4 * 10**9  # a stuck worker renews its slot each second
_LINE = re.compile(r"^(site|worker|working|error) (\d{1,19}) (\[.*\])(.*)$", re.MULTILINE)
_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
# faulthandler's words, and the byte that Python writes for a SIGTERM which the program handles.
_SIGNAL = re.compile(rf"Fatal Python error: ({'|'.join(_CRASHES)})|Stack \(most recent call first\)|\x0f")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class StackFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.lseek(self.descriptor, _TEXT_AT, os.SEEK_SET)

    def add_site(self, code: int, site: Frames) -> None:
        os.write(self.descriptor, _line(f"site {code} {json.dumps(site)}"))

    def add_error(self, steps: int, error: str, frames: Frames) -> None:
        with contextlib.suppress(OSError):
            os.write(self.descriptor, _line(f"error {steps} {json.dumps([error, *frames])}"))

    def has_room(self) -> bool:
        return os.lseek(self.descriptor, 0, os.SEEK_CUR) < _MAX_BYTES // 16

    def signal(self) -> str:
        with contextlib.suppress(OSError):
            return _signal_in(os.pread(self.descriptor, _MAX_BYTES, _TEXT_AT).decode(errors="replace"))[0]
        return ""


def _signal_in(text: str) -> tuple[str, Frames]:
    """The first signal that left a mark and, if that was a crash, the stack of the thread that crashed."""
    if (found := _SIGNAL.search(_LINE.sub("", text))) is None:
        return "", ()
    if not found[1]:
        return "SIGTERM", ()
    frames = (f"{file}:{line} in {name}" for file, line, name in _DUMPED_FRAME.findall(text)[::-1])
    return _CRASHES[found[1]], tuple(frames)


def _line(text: str) -> bytes:
    return f"\n{text} {zlib.crc32(text.encode()):08x}\n".encode()


def note_worker(path: str, worker: int, frames: Frames, is_at_work: bool) -> None:
    """From a worker's own process."""
    kind = "working" if is_at_work else "worker"
    while len(line := _line(f"{kind} {time.time_ns()} {json.dumps(frames)}")) > _SLOT_BYTES:
        frames = own if (own := of_user(frames)) != frames else frames[1:]
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), line.ljust(_SLOT_BYTES), worker % _SLOTS * _SLOT_BYTES)


def with_stacks(log: RankLog, path: Path, faults: list[str]) -> RankLog:
    """The log with whatever can be read of its file of stacks."""
    try:
        if not path.is_file():
            return log
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES).decode(errors="replace")
    except OSError:
        return log
    sites, workers = dict(enumerate(log.sites)), list[tuple[str, Frames]]()
    for kind, number, listed, checksum in _LINE.findall(text):
        if log.version >= 3 and not _line(f"{kind} {number} {listed}").endswith(f"]{checksum}\n".encode()):
            faults.append(f"{path.name} is damaged: one of its stacks is left out.")
            continue
        with contextlib.suppress(ValueError, RecursionError):
            frames = tuple(str(frame).encode(errors="replace").decode() for frame in json.loads(listed))
            if kind == "site" and int(number) < MAX_SITES:
                sites.setdefault(int(number), frames)
            elif kind == "error" and log.status == "died" and frames:
                steps = max(log.steps, min(int(number), 2**60))
                log = dataclasses.replace(log, error=frames[0], stack=frames[1:], steps=steps)
            elif kind.startswith("work") and int(number) > log.taken_at + log.clock_origin - _FRESH_NS:
                workers.append((kind, frames))
    signal, crashed_at = _signal_in(text)
    log = dataclasses.replace(
        log,
        sites=tuple(sites.get(code, ()) for code in range(max(sites) + 1)),
        signal=signal,
        stack=log.stack if log.error else crashed_at or log.stack,
    )
    if not (workers and any("/dataloader.py:" in frame for frame in log.stack)):
        return log
    if stuck := tuple(dict.fromkeys(frames for kind, frames in workers if kind == "worker")):
        # To its rank, a worker that spins looks like a child at work.
        return dataclasses.replace(log, workers=stuck, worked_at=log.worked_at * (log.work != "children"))
    return dataclasses.replace(
        log, workers=(workers[0][1],), worked_at=log.taken_at, work="children", still_ns=0
    )
