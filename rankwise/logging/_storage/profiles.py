"""The stored form of a rank's ledger. Its columns go by name, and those that hold only zeros are left out."""

import base64
import binascii
from sys import intern
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from rankwise.logging._model.profile import ACCOUNTS, GAUGES, INTERVAL, NO_CORE, Line, Profile, sums_of
from rankwise.logging._model.records import Table

_MAX_VALUE = 2**61
_PHASES_2 = "input", "forward", "backward", "optimizer", "communication", "other"
_SUMS_2 = "steps", "calls", "batches", *_PHASES_2, "gc", "cpu", "sampled", "outside"
_INTERVAL_2 = np.dtype([("index", "<i8"), ("begin", "<i8"), *((name, "<f4") for name in _SUMS_2)])


class _Stored(BaseModel):
    on_device: bool
    health: dict[str, FiniteFloat | str]
    facts: dict[str, Annotated[float, Field(ge=0, lt=_MAX_VALUE)] | str] = {}

    def checked(self, rows: Table, lines: tuple[Line, ...]) -> Profile:
        of_lines = np.array([0, *(own.ns for own in lines), *(own.stops for own in lines)], float)
        tables = rows["index"], rows["begin"], sums_of(rows), of_lines
        if (
            not (len(rows) and all(own.min() >= 0 and own.max() < _MAX_VALUE for own in tables))
            or (np.diff(rows["index"]) <= 0).any()
        ):
            raise ValueError
        return Profile(rows, lines, self.on_device, self.health, self.facts)


class StoredProfile(_Stored):
    index: str
    begin: str
    accounts: dict[str, str]
    gauges: dict[str, str]
    lines: tuple[Line, ...]

    def decoded(self) -> Profile:
        """Raises ValueError. An account of a later release's counts as `other`, so the rest still add up."""
        rows = np.zeros(len(index := _array(self.index, "<i8")), INTERVAL)
        rows["index"], rows["begin"] = index, _array(self.begin, "<i8").reshape(len(rows))
        for name, text in self.accounts.items():
            rows[name if name in ACCOUNTS else "other"] += _array(text, "<f4").reshape(len(rows))
        for name in self.gauges.keys() & GAUGES:
            rows[name] = _array(self.gauges[name], "<f4").reshape(len(rows))
        lines = tuple(  # ranks have much the same, and then share their text
            Line(intern(own.account), intern(own.where), own.ns, own.stops, intern(own.library))
            for own in self.lines
        )
        return self.checked(rows, lines)


class _Line2(BaseModel):
    phase: Annotated[int, Field(ge=0, lt=len(_PHASES_2))]
    where: str
    ns: float
    stops: int = 0


class StoredProfile2(_Stored):
    """Format 2 had six phases, and noted the collector's time and time without a core beside them."""

    history: str
    lines: tuple[_Line2, ...]

    def decoded(self) -> Profile:
        old = _array(self.history, _INTERVAL_2)
        rows = np.zeros(len(old), INTERVAL)
        for name in set(_INTERVAL_2.names or ()) - {"gc", "cpu"}:
            rows[name] = old[name]
        working = [name for name in _PHASES_2 if name in NO_CORE]
        with np.errstate(all="ignore"):  # what is not a number is refused below
            busy = np.maximum(sum(old[name] for name in working), 1)
            # On a device, nothing says whether its work hid the host's pauses.
            collecting = np.minimum(old["gc"] / busy, 1) * (not self.on_device)
            waiting = np.minimum(old["cpu"] / busy, 1 - collecting) * (not self.on_device)
            rows["gc"], rows["outside"] = busy * collecting, np.maximum(old["outside"] - busy * collecting, 0)
            for name in working:
                rows[NO_CORE[name]] = old[name] * waiting
                rows[name] = old[name] * np.maximum(1 - collecting - waiting, 0)
        lines = tuple(Line(_PHASES_2[own.phase], intern(own.where), own.ns, own.stops) for own in self.lines)
        return self.checked(rows, lines)


def _array(text: str, dtype: Any) -> Table:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), dtype)
    except binascii.Error:
        raise ValueError from None
