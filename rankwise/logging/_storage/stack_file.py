"""`rank<N>.stacks`: stacks that cannot wait for the rank's writer, or that it cannot see.

The file opens with a slot for each of the data loader's workers. Lines of text follow: call sites that may be
too new for the state, and what `faulthandler` writes while C code holds the GIL.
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

from rankwise.logging._model.frames import of_user, without_ours
from rankwise.logging._model.records import MAX_SITES, Frames, RankLog

_SLOTS, _SLOT_BYTES = 16, 2048
_TEXT_AT = _SLOTS * _SLOT_BYTES
_MAX_BYTES = 2**21
_FRESH_NS = 4 * 10**9  # a stuck worker renews its slot each second
_LINE = re.compile(r"^(site|worker) (\d{1,19}) (\[.*\])(.*)$", re.MULTILINE)
_THREAD = re.compile(r"^(?:Current t|T)hread 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.{1,600})", line (\d+) in (.*)$', re.MULTILINE)


class StackFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._end = os.lseek(self.descriptor, _TEXT_AT, os.SEEK_SET)

    def add_site(self, code: int, site: Frames) -> None:
        line = _line(f"site {code} {json.dumps(site)}")
        self._end += len(line)  # first, so that another thread does not take the line for faulthandler's
        os.write(self.descriptor, line)

    def forget_alarm(self) -> None:
        """Python runs, so what the GIL's alarm may have written no longer holds."""
        with contextlib.suppress(OSError):
            if os.lseek(self.descriptor, 0, os.SEEK_CUR) > self._end:
                os.ftruncate(self.descriptor, self._end)
                os.lseek(self.descriptor, self._end, os.SEEK_SET)


def _line(text: str) -> bytes:
    return f"\n{text} {zlib.crc32(text.encode()):08x}\n".encode()


def note_worker(path: str, worker: int, frames: Frames) -> None:
    """From a worker's own process."""
    while len(line := _line(f"worker {time.time_ns()} {json.dumps(frames)}")) > _SLOT_BYTES:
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
    sites, workers = dict(enumerate(log.sites)), []
    for kind, number, listed, checksum in _LINE.findall(text):
        if log.version >= 3 and not _line(f"{kind} {number} {listed}").endswith(f"]{checksum}\n".encode()):
            faults.append(f"{path.name} is damaged: one of its stacks is left out.")
            continue
        with contextlib.suppress(ValueError, RecursionError):
            frames = tuple(str(frame).encode(errors="replace").decode() for frame in json.loads(listed))
            if kind == "site" and int(number) < MAX_SITES:
                sites.setdefault(int(number), frames)
            elif kind == "worker" and int(number) > log.taken_at + log.clock_origin - _FRESH_NS:
                workers.append(frames)
    log = dataclasses.replace(
        log,
        sites=tuple(sites.get(code, ()) for code in range(max(sites) + 1)),
        workers=tuple(dict.fromkeys(workers))
        if any("/dataloader.py:" in frame for frame in log.stack)
        else (),
    )
    threads = [
        without_ours(tuple(f"{file}:{line} in {name}" for file, line, name in _FRAME.findall(part)[::-1]))
        for part in _THREAD.split(text)[1:]
    ]
    if not threads or log.status not in ("frozen", "died"):
        return log
    others = tuple(dict.fromkeys(filter(of_user, threads[:-1])))  # the main thread comes last
    return dataclasses.replace(log, stack=threads[-1], threads=others[:4], holds_gil=True)
