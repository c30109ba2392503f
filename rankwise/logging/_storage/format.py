"""The stored form of a rank's log, which docs/log-files.md describes. Ranks exchange the same form."""

import base64
import json
import re
import secrets
import struct
from datetime import datetime, timezone
from typing import Any

from rankwise.logging._model.members import as_slice
from rankwise.logging._model.profile import Profile
from rankwise.logging._model.records import Group, RankLog, Table

VERSION = 3
FORMAT = "rankwise-log"

RUN_NAME = re.compile(r"run-\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")
STATE_NAME = re.compile(r"rank(0|[1-9]\d{0,8})\.json")
START_UP_NAME = re.compile(r"starting-rank(0|[1-9]\d{0,8})-[0-9a-f]{8}\.json")

# A `.calls` file is this header, the call that began last, and from RING_AT a ring of records.
MAGIC = b"RWCALLS\0"
HEADER = struct.Struct("<8sIIQQ")  # magic, version, rank, the ring's capacity, records written or under way
LATEST_AT = HEADER.size
RING_AT = 128


def new_run_name() -> str:
    """Names sort by the time at which the run began."""
    return f"run-{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


def encode_state(log: RankLog, **extra: Any) -> bytes:
    return json.dumps(state_of(log, **extra), separators=(",", ":")).encode()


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
        "error": log.error,
        **extra,
        "names": log.names,
        "dtypes": log.dtypes,
        "sites": log.sites,
        "groups": [_group_state(group) for group in log.groups],
        "unfinished": table_text(log.calls[log.calls["end"] == 0]),
        "totals": table_text(log.bins),
        "profile": log.profile and _profile_state(log.profile),
    }


def _group_state(group: Group) -> dict[str, Any]:
    """A slice of a mesh is stored as its first member and its shape, and any other group as a list."""
    found = as_slice(group.ranks)
    ranks = list(group.ranks) if found is None else {"first": found[0], "shape": found[1]}
    return {field: getattr(group, field) for field in group.__slots__} | {"ranks": ranks}


def _profile_state(profile: Profile) -> dict[str, Any]:
    lines = [vars(line) for line in profile.lines]
    return {**vars(profile), "history": table_text(profile.history), "lines": lines}


def table_text(table: Table) -> str:
    return base64.b64encode(table.tobytes()).decode()
