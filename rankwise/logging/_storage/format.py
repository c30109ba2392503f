"""The stored form of a rank's log, which docs/log-format.md describes."""

import base64
import json
import os
import re
import secrets
import struct
import time
import zlib
from datetime import datetime, timezone
from typing import Any

import numpy as np

from rankwise.logging._model.members import as_slice
from rankwise.logging._model.profile import ACCOUNTS, GAUGES, Profile
from rankwise.logging._model.records import BIN, RECORD, Group, RankLog, Table
from rankwise.logging._storage.columns import columns_of
from rankwise.logging._storage.memory import memory_fields

VERSION = 3
FORMAT = "rankwise-log"

RUN_NAME = re.compile(r"run-\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")
STATE_NAME = re.compile(r"rank(0|[1-9]\d{0,8})\.json")
START_UP_NAME = re.compile(r"starting-rank(0|[1-9]\d{0,8})-[0-9a-f]{8}\.json")

# A `.calls` file is this header, a slot for the call that began last, and a ring of slots.
MAGIC = b"RWCALLS\0"
HEADER = struct.Struct("<8sIIQQ")  # magic, version, rank, the ring's capacity, records written or under way
_COLUMNS = {"calls": columns_of(RECORD), "totals": columns_of(BIN)}
_ODD = 0x9E3779B1


def slot_size(record: np.dtype[Any]) -> int:
    """A record, padded to whole 32-bit words, and its checksum."""
    return -(-record.itemsize // 4) * 4 + 4


SLOT_SIZE = slot_size(RECORD)
RING_AT = HEADER.size + SLOT_SIZE


def seed_of(run: str, rank: int) -> int:
    """Where a ring's checksums start, so that another run's or rank's records fail them."""
    return zlib.crc32(f"{run} {rank}".encode(errors="replace"))


def checksums(words: Table, numbers: Table, seed: int) -> Table:
    """A weighted sum of each row, which takes nanoseconds where a CRC would take a call for each record.

    The weights are odd, so any change to one word changes it. A record's number in the log is part of it,
    so a slot that still holds an earlier lap's record fails too.
    """
    weights = np.cumprod(np.full(words.shape[1], _ODD, np.uint32), dtype=np.uint32)
    sums: Table = np.einsum("ij,j->i", words, weights) + (numbers + seed).astype(np.uint32)
    return sums


def encode_slots(records: Table, first: int, seed: int) -> bytes:
    """For the ring. `first` is how many records the log held before these."""
    slots = np.zeros((len(records), SLOT_SIZE), np.uint8)
    slots[:, : RECORD.itemsize] = np.ascontiguousarray(records).view(np.uint8).reshape(-1, RECORD.itemsize)
    words = slots.view("<u4")
    words[:, -1] = checksums(words[:, :-1], first + np.arange(len(records)), seed)
    return slots.tobytes()


def encode_latest(record: bytes, seed: int) -> bytes:
    """For the slot before the ring. For a single record, a CRC is the quicker."""
    return record.ljust(SLOT_SIZE - 4, b"\0") + zlib.crc32(record, seed).to_bytes(4, "little")


def new_run_name(began: float | None = None) -> str:
    """Names sort by the time at which the run began: now, or this many seconds after 1970."""
    mark = job_mark(os.environ.get("RANKWISE_JOB_ID") or secrets.token_hex())
    return f"run-{datetime.fromtimestamp(began or time.time(), timezone.utc):%Y%m%d-%H%M%S-%f}-{mark}"


def job_mark(job_id: str) -> str:
    """The end of the names of a job's runs, by which `rankwise run` tells them from another job's."""
    return f"{zlib.crc32(job_id.encode(errors='replace')) & 0xFFFF:04x}"


def encode_state(log: RankLog, **extra: Any) -> bytes:
    return with_checksum(state_of(log, **extra))


def with_checksum(state: dict[str, Any]) -> bytes:
    """The state as JSON, with the CRC of its other fields as the last."""
    text = compact_json({key: value for key, value in state.items() if key != "checksum"})
    return b'%b,"checksum":%d}' % (text[:-1], zlib.crc32(text))


def compact_json(state: dict[str, Any]) -> bytes:
    return json.dumps(state, separators=(",", ":")).encode()


def state_of(log: RankLog, **extra: Any) -> dict[str, Any]:
    """All of a log but its finished calls, as values that JSON can hold."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "identity": vars(log.identity),
        "status": log.status,
        "taken_at": log.taken_at,
        "clock_origin": log.clock_origin,
        "resumed_at": log.resumed_at,
        "steps": log.steps,
        "first_step": log.first_step,
        "stage": log.stage,
        "stack": log.stack,
        "threads": log.threads,
        "still_ns": log.still_ns,
        **{name: getattr(log, name) for name in ("worked_at", "work", "habit_ns", "pauses", "sampled")},
        "error": log.error,
        "signal": log.signal,
        **extra,
        "columns": _COLUMNS,
        "names": log.names,
        "dtypes": log.dtypes,
        "sites": log.sites,
        "groups": [_group_state(group) for group in log.groups],
        "unfinished": table_text(log.calls[log.calls["end"] == 0]),
        "totals": table_text(log.bins),
        "profile": log.profile and _profile_state(log.profile),
        **memory_fields(log.memory),
    }


def _group_state(group: Group) -> dict[str, Any]:
    """A slice of a mesh is stored as its first member and its shape, and any other group as a list."""
    found = as_slice(group.ranks)
    ranks = list(group.ranks) if found is None else {"first": found[0], "shape": found[1]}
    return {field: getattr(group, field) for field in group.__slots__} | {"ranks": ranks}


def _profile_state(profile: Profile) -> dict[str, Any]:
    rows = profile.history
    state = {name: table_text(rows[name]) for name in ("index", "begin")}
    columns = {
        kind: {name: table_text(rows[name]) for name in names if rows[name].any()}
        for kind, names in (("accounts", ACCOUNTS), ("gauges", GAUGES))
    }
    lines = [{field: getattr(line, field) for field in line.__slots__} for line in profile.lines]
    return {
        **state,
        **columns,
        "lines": lines,
        "on_device": profile.on_device,
        "health": profile.health,
        "facts": profile.facts,
    }


def table_text(table: Table) -> str:
    return base64.b64encode(table.tobytes()).decode()
