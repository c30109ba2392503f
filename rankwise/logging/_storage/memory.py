"""The stored form of a rank's memory: its readings, which may be written rarely, and the latest figures."""

import base64
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from rankwise.logging._model.memory import READING, MemoryLog, Reading

_MAX_VALUE = 2**61
_Size = Annotated[int, Field(ge=0, lt=_MAX_VALUE)]


class StoredMemory(BaseModel):
    readings: dict[str, str]
    device_total: _Size = 0
    oom_counter: str = ""


class LastMemory(BaseModel):
    reading: tuple[_Size, ...]
    host_peak: _Size = 0
    host_limit: _Size = 0
    host_free: _Size = 0
    oom_kills: _Size = 0
    oom_killed_at: _Size = 0


def memory_fields(memory: MemoryLog | None) -> dict[str, Any]:
    if memory is None:
        return {"memory": None, "last_memory": None}
    rows, figures = memory.readings, vars(memory)
    columns = {
        name: base64.b64encode(rows[name].tobytes()).decode() for name in Reading._fields if rows[name].any()
    }
    return {
        "memory": {name: figures[name] for name in StoredMemory.model_fields} | {"readings": columns},
        "last_memory": {"reading": rows[-1].tolist()}
        | {name: figures[name] for name in LastMemory.model_fields if figures.get(name)},
    }


def decoded_memory(stored: StoredMemory | None, last: LastMemory | None) -> MemoryLog | None:
    """Raises ValueError."""
    if last is None:
        return None
    count = len(Reading._fields)  # another release may have more of them, or fewer
    latest = np.array([(last.reading + (0,) * count)[:count]], READING)
    memory = MemoryLog(latest, **last.model_dump(exclude={"reading"}))
    if stored is None:
        return memory
    columns = {
        name: np.frombuffer(base64.b64decode(text, validate=True), "<i8")
        for name, text in stored.readings.items()
        if name in Reading._fields
    }
    rows = np.zeros(len(columns.get("at", ())), READING)
    for name, values in columns.items():
        rows[name] = values.reshape(len(rows))
        if ((values < 0) | (values >= _MAX_VALUE)).any():
            raise ValueError
    rows = np.concatenate([rows[rows["at"] < latest["at"]], latest])
    return replace(memory, readings=rows, **stored.model_dump(exclude={"readings"}))
