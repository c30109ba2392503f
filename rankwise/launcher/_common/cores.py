"""Dividing a host's cores among its ranks, using the topology in sysfs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from rankwise._common.errors import InputError, SetupError
from rankwise._common.nodelist import shorten

_SYSTEM = Path("/sys/devices/system")
_CGROUP = Path("/sys/fs/cgroup")
_MAX_CORE = 65535


@dataclasses.dataclass(frozen=True)
class CoreSet:
    """The cores of one rank, and their NUMA node if they are all on one."""

    cores: Sequence[int]
    numa_node: int | None


def parse_cores(text: str) -> list[int]:
    """The cores of a list such as `0,2-5`."""
    cores: dict[int, None] = {}
    for item in text.split(","):
        bounds = re.fullmatch(r"\s*([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?\s*", item)
        span = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else None
        if not span or span[-1] > _MAX_CORE or not cores.keys().isdisjoint(span):
            raise InputError(f"{shorten(text)} is not a list of distinct cores such as 0,2-5.")
        cores |= dict.fromkeys(span)
    return list(cores)


def numa_nodes(system: Path = _SYSTEM) -> dict[int, set[int]]:
    """The cores that this process may use on each NUMA node that has any."""
    allowed = _allowed_cores()
    nodes = {int(path.parent.name[4:]): _cpu_list(path) for path in system.glob("node/node[0-9]*/cpulist")}
    return {node: cores & allowed for node, cores in sorted(nodes.items()) if cores & allowed}


def physical_cores(system: Path = _SYSTEM) -> list[int]:
    """One hardware thread of each core that this process may use, NUMA node by NUMA node."""
    allowed = _allowed_cores()
    siblings = (_cpu_list(system / f"cpu/cpu{n}/topology/thread_siblings_list") | {n} for n in allowed)
    node_of = {core: node for node, cores in numa_nodes(system).items() for core in cores}
    return sorted({min(threads & allowed) for threads in siblings}, key=lambda n: (node_of.get(n, 0), n))


def threads_per_rank(ranks: int, system: Path = _SYSTEM, cgroup: Path = _CGROUP) -> int:
    """The most threads that each rank can run without exceeding the cores or a container's CPU quota."""
    cores = len(physical_cores(system))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            cores = min(cores, quota // period) if quota > 0 else cores
    return max(1, cores // ranks)


def split_cores(ranks: int, core_list: str, system: Path = _SYSTEM) -> list[CoreSet]:
    """Split the listed cores, or by default the physical ones, into equal consecutive sets."""
    if not hasattr(os, "sched_setaffinity"):
        raise SetupError("--bind_cores_to_rank needs Linux: this system cannot bind a process to cores.")
    cores, allowed = parse_cores(core_list) if core_list else physical_cores(system), _allowed_cores()
    if outside := [core for core in cores if core not in allowed]:
        usable = ",".join(map(str, sorted(allowed)))
        raise InputError(f"--bind_core_list has core {outside[0]}, but the job may use only {usable}.")
    if not (size := len(cores) // ranks):
        raise InputError(
            f"--bind_cores_to_rank needs a core for each of {ranks} ranks, and has {len(cores)}. "
            "Start fewer ranks, or leave the flag out."
        )
    nodes = numa_nodes(system)
    shares = [cores[rank * size : (rank + 1) * size] for rank in range(ranks)]
    return [CoreSet(own, next((n for n in nodes if nodes[n].issuperset(own)), None)) for own in shares]


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cpu_list(path: Path) -> set[int]:
    try:
        return set(parse_cores(path.read_text()))
    except (OSError, InputError):
        return set()
