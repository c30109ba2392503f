"""Host memory figures: this process's resident set, and what is free within its cgroup limits."""

import contextlib
import functools
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _Files(NamedTuple):
    limit: str
    usage: str
    reclaimable: str
    """The line of `memory.stat` for cached files that the kernel drops before it kills anything."""


_ROOT = Path("/")
_NO_LIMIT = 2**62  # version 1 of cgroups writes a number above this for none
_FILES = {
    "cgroup2": _Files("memory.max", "memory.current", "inactive_file"),
    "cgroup": _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _read(path: Path | str) -> str:
    """Without Python's file objects, which take longer than the kernel does."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 2**14), b"")).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _number(text: str, label: str = "") -> int | None:
    match = re.search(rf"^{label}\s*(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def _control_groups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """This process's memory control group and those above it: a limit on any of them binds."""
    own = {}
    for controllers, path in re.findall(
        r"^\d+:([^:]*):(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE
    ):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) /(\S*) .*- (cgroup2?) ", _read(root / "proc/self/mountinfo"), re.M
    )
    for mounted, mount_point, kind in mounts:
        if kind in own:
            inside = own[kind].relative_to(mounted) if own[kind].is_relative_to(mounted) else PurePosixPath()
            for group in (inside, *inside.parents):
                yield root / mount_point / group, _FILES[kind]


@functools.cache
def _limits(root: Path) -> tuple[int, list[tuple[str, Path, _Files]]]:
    """The machine's memory, and the file and group of each limit. A limit may change while a job runs."""
    groups = [(str(folder / own.limit), folder, own) for folder, own in _control_groups(root)]
    return psutil.virtual_memory().total, [group for group in groups if os.path.exists(group[0])]


def total_bytes() -> int:
    machine, groups = _limits(_ROOT)
    return min([machine, *(int(text) for path, *_ in groups if (text := _read(path))[:1].isdigit())])


def free_and_total(root: Path = _ROOT) -> tuple[int, int]:
    """Bytes that are still free, and bytes in all, within the tightest limit on this process."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for path, folder, files in _limits(root)[1]:
        limit = _number(_read(path))
        if limit is not None and limit < _NO_LIMIT:
            used = _number(_read(folder / files.usage)) or 0
            used -= _number(_read(folder / "memory.stat"), files.reclaimable) or 0
            free, total = min(free, limit - used), min(total, limit)
    return max(0, min(free, total)), total


class ResidentMemory:
    """The process's resident set. Linux keeps its peak; elsewhere the peak is that of our own readings."""

    def __init__(self) -> None:
        self._peak = 0
        self._stale_mark = 0

    def now(self) -> int:
        pages = _read("/proc/self/statm").split()
        resident: int = int(pages[1]) * mmap.PAGESIZE if pages else psutil.Process().memory_info().rss
        self._peak = max(self._peak, resident)
        return resident

    def peak(self) -> int:
        self.now()
        mark = self._high_water_mark()
        self._peak = max(self._peak, mark if mark > self._stale_mark else 0)
        return self._peak

    def reset_peak(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the mark, and nothing else
        self._peak, self._stale_mark = 0, self._high_water_mark()

    @staticmethod
    def _high_water_mark() -> int:
        _, found, rest = _read("/proc/self/status").partition("\nVmHWM:")
        return 1024 * int(rest.split(None, 1)[0]) if found else 0
