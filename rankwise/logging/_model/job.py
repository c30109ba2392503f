"""Several ranks' logs, brought to one set of names, dtypes and groups so that they can be compared."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise._common import words
from rankwise.logging._model.operations import OPERATIONS, RECV, SEND
from rankwise.logging._model.records import PAUSED, Frames, Group, RankLog, Table, open_or_failed

_MAX_NAMES = 2**16 - 1
_SAME_CLOCK_NS = 10**8


@dataclass(frozen=True)
class Capabilities:
    """What a job's source can tell. The defaults are those of our own logs."""

    times: bool = True
    """How long calls took, and for how long one has been unfinished."""
    exposure: bool = True
    """When each call was issued, and how much of it held the program up."""
    processes: bool = True
    """Where each rank is in its code, and how it ended."""
    queues: bool = True
    """Whether a call has begun on the device, or is queued behind another."""
    messages: bool = True
    """The tags of sends and receives, and which of them belong together."""
    labels: bool = True
    """The names that the program gave its calls. Without them, a call's name is torch's for its operation."""
    peers: bool = True
    """How ranks compare, and what passes between them: there is more than one."""
    history: bool = True
    """The run from its start to its end. A profiler's trace has a few steps, which stand for the rest."""


@dataclass(frozen=True)
class Job:
    """A rank whose log is missing is left out, so a log's position in `logs` need not be its rank."""

    logs: tuple[RankLog, ...]
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    groups: tuple[Group, ...]
    """For their names and members. How far each rank has got is in `progress`."""
    progress: tuple[dict[int, Group], ...]
    capabilities: Capabilities
    unknown: frozenset[int] = frozenset()
    """Ranks that took part, but whose logs are lost or damaged. What those lack is no evidence."""

    @classmethod
    def of(cls, logs: Iterable[RankLog], **lacks: bool) -> "Job":
        """`logs` are in order of rank. Each is taken in turn, so a generator can release the original.

        `lacks` are the capabilities that differ from those of our own logs.
        """
        ordered: list[RankLog] = []
        names: dict[str, int] = {}
        dtypes: dict[str, int] = {}
        keys: dict[Hashable, int] = {}
        groups: dict[int, Group] = {}
        progress = []
        for index, log in enumerate(logs):
            name_codes = np.minimum(_codes(names, log.names), _MAX_NAMES)
            own = [(group.name, group.ranks, None if group.shared else index) for group in log.groups]
            group_codes = _codes(keys, own)
            progress.append(dict(zip(group_codes.tolist(), log.groups, strict=True)))
            groups |= progress[-1]
            tables = {"name": name_codes, "dtype": _codes(dtypes, log.dtypes), "group": group_codes}
            changed = {key: codes for key, codes in tables.items() if codes.tolist() != [*range(len(codes))]}
            calls, bins = log.calls.copy() if changed else log.calls.view(), log.bins.copy()
            for column, codes in changed.items():
                calls[column] = codes[calls[column]]
            bins["name"] = name_codes[bins["name"]]
            calls.flags.writeable = bins.flags.writeable = False
            ordered.append(dataclasses.replace(log, calls=calls, bins=bins))
        shared: dict[str, Any] = {
            "names": tuple(names),
            "dtypes": tuple(dtypes),
            "groups": tuple(groups[code] for code in range(len(groups))),
        }
        lacks.setdefault("exposure", all(log.version > 1 for log in ordered))
        can = Capabilities(peers=any(log.identity.world_size > 1 for log in ordered), **lacks)
        alike = tuple(dataclasses.replace(log, **shared) for log in ordered)
        return cls(alike, **shared, progress=tuple(progress), capabilities=can)

    @property
    def world_size(self) -> int:
        return self.logs[0].identity.world_size

    def log_of(self, rank: int) -> RankLog:
        return self.logs[self.positions[rank]]

    def site_of(self, rank: int, call: Any) -> Frames:
        """The innermost frames of the program as that rank made the call; none if they are not known."""
        sites = self.log_of(rank).sites
        return sites[call["site"]] if call["site"] < len(sites) else ()

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each rank's position in `logs`."""
        return {log.identity.rank: position for position, log in enumerate(self.logs)}

    @cached_property
    def unended(self) -> dict[int, Table]:
        """Each rank's failed and unfinished calls."""
        return {log.identity.rank: log.calls[open_or_failed(log.calls)] for log in self.logs}

    @cached_property
    def least_issued(self) -> dict[int, int]:
        """For each group, the fewest collectives that a member has issued, of those that are counting."""
        least = dict.fromkeys(range(len(self.groups)), 2**62)
        for log, progress in zip(self.logs, self.progress, strict=True):
            for code, group in progress.items() if log.resumed_at != PAUSED else ():
                least[code] = min(least[code], group.collectives)
        return least

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each log's calls begin in an array that has an entry for every call of the job."""
        return np.cumsum([0, *(len(log.calls) for log in self.logs)], dtype=np.int64)

    @cached_property
    def clocks(self) -> list[tuple[str, int]]:
        """For each log, the host and origin of its clock. Containers may share a name but not a clock."""
        clocks, origins = [], defaultdict[str, list[int]](list)
        for log in self.logs:
            known = origins[log.identity.host]
            near = [origin for origin in known if abs(origin - log.clock_origin) < _SAME_CLOCK_NS]
            known += [] if near else [log.clock_origin]
            clocks.append((log.identity.host, near[0] if near else log.clock_origin))
        return clocks

    def part(self, position: int) -> slice:
        return slice(int(self.offsets[position]), int(self.offsets[position + 1]))

    def name_ranks(self, ranks: Iterable[int]) -> str:
        """`rank 2 (node-b)`; the hosts are left out when there are many."""
        ranks = sorted(ranks)
        known = [self.logs[self.positions[rank]].identity.host for rank in ranks if rank in self.positions]
        hosts = list(dict.fromkeys(filter(None, known)))
        return words.ranks(ranks) + (f" ({', '.join(hosts)})" if 0 < len(hosts) <= 3 else "")

    def name_group(self, code: int) -> str:
        group = self.groups[code]
        if len(group.ranks) == self.world_size and group.name == "0":
            return "the world group"
        return f"group {group.description or group.name} ({words.ranks(group.ranks)})"

    def name_call(self, call: Any) -> str:
        """`all_reduce #12 (4.0 KB of float32) in the world group`. Our logs count from 0."""
        op, name, peer = OPERATIONS[call["op"]].name, self.names[call["name"]], int(call["peer"])
        text = name if name == op or not self.capabilities.labels else f"{op} {name!r}"
        has_number = call["number"] >= 0 and (self.capabilities.messages or call["op"] not in (SEND, RECV))
        text += f" #{call['number']}" if has_number else ""
        if call["op"] in (SEND, RECV):
            text += f" {'to' if call['op'] == SEND else 'from'} {f'rank {peer}' if peer >= 0 else 'any rank'}"
        text += (
            f" ({words.size(int(call['bytes']))} of {self.dtypes[call['dtype']]})" if call["dtype"] else ""
        )
        return f"{text} in {self.name_group(call['group'])}"


def _codes(table: dict[Any, int], keys: Iterable[Hashable]) -> NDArray[np.int64]:
    return np.array([table.setdefault(key, len(table)) for key in keys], np.int64)
