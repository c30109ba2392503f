"""Reads a rank's stored state back, trusting nothing in it."""

import base64
import binascii
import dataclasses
import functools
import json
import math
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from rankwise.logging._model.members import compact, from_slice
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.records import (
    BIN,
    MAX_SITES,
    RECORD,
    Frames,
    Group,
    Identity,
    RankLog,
    Stage,
    Table,
    Timing,
    Work,
    without_forgotten,
)
from rankwise.logging._model.totals import Totals, bins_of
from rankwise.logging._storage import live, older
from rankwise.logging._storage.columns import by_name
from rankwise.logging._storage.format import FORMAT, VERSION, compact_json
from rankwise.logging._storage.memory import LastMemory, StoredMemory, decoded_memory
from rankwise.logging._storage.profiles import StoredProfile, StoredProfile2
from rankwise.logging._storage.shares import coarsened

MAX_WORLD_SIZE = 2**20
_MAX_TIME = 2**61  # 73 years of nanoseconds: sums and differences of these cannot overflow
_MAX_BYTES = 2**50
_MAX_STATE_BYTES = 256 * 2**20
_Count = Annotated[int, Field(ge=0, lt=_MAX_TIME)]
_Size = Annotated[int, Field(ge=1, le=MAX_WORLD_SIZE)]
_Stride = Annotated[int, Field(gt=-MAX_WORLD_SIZE, lt=MAX_WORLD_SIZE)]
_Columns = Annotated[
    dict[Annotated[str, Field(min_length=1)], Annotated[str, Field(pattern=r"^(\|[iu]1|<[iuf][248])$")]],
    Field(min_length=1, max_length=1024),
]


class Damaged(Exception):
    """The text says how."""


class Newer(Exception):
    """The text is the format's version."""


class Process(BaseModel):
    pid: Annotated[int, Field(gt=0, lt=2**31)]
    began: float
    space: str


class MeshSlice(BaseModel):
    first: Annotated[int, Field(ge=-1, lt=MAX_WORLD_SIZE)]
    shape: Annotated[tuple[tuple[_Size, _Stride], ...], Field(min_length=1, max_length=20)]


class StoredGroup(BaseModel):
    name: str
    ranks: (
        Annotated[tuple[Annotated[int, Field(ge=-1, lt=MAX_WORLD_SIZE)], ...], Field(min_length=1)]
        | MeshSlice
    )
    collectives: int = 0
    sent: dict[int, int] = {}
    received: dict[int, int] = {}
    shared: bool = True
    description: str = ""
    since: _Count = 0
    timeout: Annotated[float, Field(ge=0, lt=1e18)] = 0.0

    def decoded(self, world_size: int) -> Group:
        ranks: Sequence[int]
        if isinstance(own := self.ranks, MeshSlice):
            reach = [(count - 1) * stride for count, stride in own.shape]
            least, most = (own.first + sum(pick(step, 0) for step in reach) for pick in (min, max))
            size = math.prod(count for count, _ in own.shape)
            if size > (world_size if self.shared else MAX_WORLD_SIZE):
                raise Damaged("its ranks do not fit its world size")
            ranks = from_slice(own.first, own.shape)
        else:
            ranks, least, most = _listed(own), min(own), max(own)
        if self.shared and not 0 <= least <= most < world_size:
            raise Damaged("its ranks do not fit its world size")
        return Group(
            self.name,
            ranks,
            self.collectives,
            self.sent,
            self.received,
            self.shared,
            self.description,
            self.since,
            self.timeout,
        )


_listed = functools.lru_cache(256)(compact)  # so that ranks' logs share one copy


@functools.lru_cache(4 * MAX_SITES)
def _site(frames: Frames) -> Frames:
    """The copy that other ranks' logs have too."""
    return frames


class Columns(BaseModel):
    calls: _Columns
    totals: _Columns


class State(BaseModel):
    version: Annotated[int, Field(ge=1)]
    identity: Identity
    status: Literal["running", "exited", "died", "frozen"]
    taken_at: _Count
    clock_origin: Annotated[int, Field(gt=-_MAX_TIME, lt=2 * _MAX_TIME)]
    resumed_at: _Count
    steps: _Count
    first_step: _Count
    stage: Stage = "job"
    stack: Frames
    threads: tuple[Frames, ...] = ()
    still_ns: _Count = 0
    worked_at: _Count = 0
    work: Work = ""
    habit_ns: _Count = 0
    pauses: tuple[tuple[_Count, _Count], ...] = ()
    sampled: str = ""
    sites: Annotated[tuple[Frames, ...], Field(min_length=1, max_length=MAX_SITES)] = ((),)
    error: str
    names: Annotated[tuple[str, ...], Field(min_length=len(OPERATIONS), max_length=2**16)]
    dtypes: Annotated[tuple[str, ...], Field(min_length=1, max_length=256)]
    columns: Columns
    stored_groups: tuple[StoredGroup, ...] = Field(alias="groups")
    unfinished: str
    totals: str
    untallied: str = ""
    written: _Count = 0
    process: Process | None = None
    profile: StoredProfile | StoredProfile2 | None = None
    memory: StoredMemory | None = None
    last_memory: LastMemory | None = None
    signal: str = ""
    restarts: _Count = 0
    run: str = ""
    helper_of: str = ""
    script: str = ""
    read_at: int = Field(default_factory=time.time_ns)
    """Reading a large run takes long, and must not make its ranks seem silent."""
    stale: str = ""
    """Why the rank's newer state could not be read."""
    opened_at: Annotated[int, Field(ge=0, lt=2 * _MAX_TIME)] = 0

    @functools.cached_property
    def groups(self) -> tuple[Group, ...]:
        return tuple(group.decoded(self.identity.world_size) for group in self.stored_groups)

    @property
    def last_heard(self) -> int:
        """In nanoseconds since 1970, like `opened_at`."""
        return self.taken_at + self.clock_origin

    @property
    def stored_record(self) -> np.dtype[Any]:
        return np.dtype(list(self.columns.calls.items()))

    def upgraded(self, stored: Table) -> Table:
        start = stored["start"] if "start" in self.columns.calls else 0
        calls = by_name(stored, RECORD, {"issued": start, "number": -1, "peer": -1})
        return older.upgrade(calls, stored) if self.version == 1 else calls

    def sound(self, calls: Table) -> Any:
        """Which records refer only to what the tables hold, and have possible values."""
        start, end, timing = calls["start"], calls["end"], calls["timing"]
        good = (calls["name"] < len(self.names)) & (calls["dtype"] < len(self.dtypes))
        good &= (calls["group"] < len(self.groups)) & (calls["op"] < len(OPERATIONS))
        good &= (calls["issued"] > 0) & (start >= calls["issued"]) & (start < _MAX_TIME) & (end < _MAX_TIME)
        good &= ((end == 0) == (timing == Timing.UNFINISHED)) & (timing < len(Timing))
        good &= (end == 0) | (end >= start)
        good &= (
            (calls["bytes"].view(np.uint64) < _MAX_BYTES)
            & (calls["number"] >= -1)
            & (calls["number"] < _MAX_TIME)
        )
        return good & (calls["peer"] >= -1) & (calls["peer"] < self.identity.world_size)

    @functools.cached_property
    def own_log(self) -> RankLog:
        """The log without its finished calls."""
        plain = {name: value for name, value in self if name in RankLog.__dataclass_fields__}
        plain["groups"], plain["sites"] = self.groups, tuple(map(_site, self.sites))
        try:
            plain["profile"] = self.profile and self.profile.decoded()
            plain["memory"] = decoded_memory(self.memory, self.last_memory)
        except ValueError:
            raise Damaged("its history is not valid") from None
        return RankLog(calls=self._records(self.unfinished), bins=self._bins(), **plain)

    def condense(self) -> None:
        """Keep only this rank's share of the history, and none of the text that it was stored as."""
        vars(self).update(
            own_log=coarsened(self.own_log), profile=None, memory=None, sites=(), totals="", untallied=""
        )

    def log(self, finished: Table) -> RankLog:
        unfinished = self.own_log.calls
        calls = np.concatenate([finished, unfinished]) if len(unfinished) else finished
        if not calls.flags.writeable or (np.diff(calls["start"]) < 0).any():
            calls = calls.take(np.argsort(calls["start"], kind="stable"))
        return dataclasses.replace(self.own_log, calls=without_forgotten(calls, self.groups))

    def _records(self, text: str) -> Table:
        records = self.upgraded(_table(text, self.stored_record))
        if not self.sound(records).all():
            raise Damaged("some of its calls are not valid")
        return records

    def _bins(self) -> Table:
        bins = by_name(_table(self.totals, np.dtype(list(self.columns.totals.items()))), BIN, {})
        sums = np.stack([bins[name] for name in ("bytes", "latency", "tput", "busbw")])
        sizes = np.stack([bins[name] for name in ("size", "smallest", "largest", "count")]).view(np.uint64)
        plausible = ((sums >= 0) & (sums < 1e30)).all() and (sizes <= _MAX_BYTES).all()
        named = (bins["name"].view(np.uint64) < len(self.names)).all()
        if not (plausible and named and bins["count"].all()):
            raise Damaged("its totals are not valid")
        if not self.untallied:
            return bins
        totals = Totals()
        totals.restore(bins)
        totals.add(bins_of(self._records(self.untallied), self.groups))
        return totals.bins


def read_state(path: Path) -> State:
    """A rank's `.json` file or, if that is newer, its `.live` file."""
    for _ in range(2):  # a rank that exits replaces the first and then removes the second
        if not path.is_file() or path.stat().st_size > _MAX_STATE_BYTES:
            raise Damaged("it is not a rankwise log")
        found, newer = _parsed(path.read_bytes()), path.with_suffix(".live")
        try:
            latest = live.read_state(newer, _MAX_STATE_BYTES) if newer.is_file() else None
            stale = "is missing" if latest is None and found.get("has_live") else ""
        except (OSError, ValueError):
            latest, stale = None, "is damaged" * bool(found.get("has_live"))
        if not stale:
            break
    if latest is not None and _time_of(latest) > _time_of(found):
        found = latest
    return _validated({**found, "stale": stale})


def _time_of(state: dict[str, Any]) -> int:
    return moment if isinstance(moment := state.get("taken_at"), int) else 0


def left_out(name: str, error: Exception) -> str:
    return f"{name} is left out: {getattr(error, 'strerror', None) or error}."


def _parsed(data: bytes) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        raise Damaged("it is cut short, or not JSON") from None
    if (
        not isinstance(found, dict)
        or found.get("format") != FORMAT
        or not isinstance(found.get("version"), int)
    ):
        raise Damaged("it is not a rankwise log")
    if found["version"] > VERSION:
        raise Newer(found["version"])
    # It is of the content, so that a file whose spacing or line ends have changed still opens.
    checksum = found.pop("checksum", None)
    if (
        (found["version"] >= 3 or "columns" in found)
        and checksum != zlib.crc32(data.rpartition(b',"checksum":')[0] + b"}")  # as it was written
        and checksum != zlib.crc32(compact_json(found))
    ):
        raise Damaged("it is damaged, as its checksum shows")
    return found


def _validated(found: dict[str, Any]) -> State:
    if found.get("version") in (1, 2):
        found = found | {"columns": {"calls": older.CALLS[found["version"]], "totals": older.TOTALS}}
    try:
        state = State.model_validate(found)
    except ValidationError as error:
        raise Damaged(f"its field {'.'.join(map(str, error.errors()[0]['loc']))} is not valid") from None
    if not 0 <= state.identity.rank < state.identity.world_size <= MAX_WORLD_SIZE:
        raise Damaged("its ranks do not fit its world size")
    state.groups  # noqa: B018 (decoding them checks them)
    return state


def _table(text: str, dtype: np.dtype[Any]) -> Table:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), dtype)
    except (binascii.Error, ValueError):
        raise Damaged("its totals or calls are cut short") from None
