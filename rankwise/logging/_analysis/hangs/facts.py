"""The root causes that the analysis can find, as data. `sentences.py` puts them into words."""

from dataclasses import dataclass
from typing import Any

from rankwise.logging._analysis.hangs.stuck import StuckCollective

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Mismatch:
    """Ranks disagree on a collective. `ranks`, here and below, are those at fault."""

    ranks: Ranks
    group: int
    number: int
    aspects: tuple[str, ...]
    sides: tuple[dict[int, Any], ...]
    """The records of the ranks that agree with each other, the largest side first."""

    @property
    def shifts(self) -> bool:
        """The operations differ, so a call was skipped or added and every later one is out of step too."""
        return self.aspects[0] == "operation"


@dataclass(frozen=True)
class CrossedMessage:
    """A receive cannot take the send that was meant for it."""

    ranks: Ranks
    sides: tuple[dict[int, Any], ...]
    """The sender's record, and the receiver's."""


@dataclass(frozen=True)
class Wait:
    stuck: StuckCollective
    awaited: Ranks

    @property
    def waiters(self) -> Ranks:
        return tuple(sorted(self.stuck.calls.keys() - set(self.awaited)))


@dataclass(frozen=True)
class Absence:
    ranks: Ranks
    wait: Wait
    at_work: bool = False
    """They make progress, so this is a problem only when the wait nears the group's timeout."""


@dataclass(frozen=True)
class StoppedDevice:
    ranks: Ranks
    stuck: StuckCollective
    """The call at which it stopped. The others may be waiting in a later one."""
    wait: Wait


@dataclass(frozen=True)
class Cycle:
    ranks: Ranks
    waits: tuple[Wait, ...]


@dataclass(frozen=True)
class AllInside:
    """Everyone came and agreed, and still the call does not end."""

    ranks: Ranks
    stuck: StuckCollective


@dataclass(frozen=True)
class Gone:
    """Ranks that left no dump, though nobody is seen to wait for them."""

    ranks: Ranks


@dataclass(frozen=True)
class Failure:
    """The ranks that ended badly first, while none was waiting for them."""

    ranks: Ranks
    is_certain: bool = True
    """False if some of them may only have been stopped because of another."""


@dataclass(frozen=True)
class Skip:
    """What lies behind a mismatch or an absence: these ranks made fewer backward passes than the others."""

    ranks: Ranks
    count: int
    step: int | None
    """Of the first, if the others skipped none."""


@dataclass(frozen=True)
class Stall:
    ranks: Ranks
    still_ns: int
    habit_ns: int
    """The job's longest earlier pause between calls."""


@dataclass(frozen=True)
class StartUp:
    ranks: Ranks
    waiters: Ranks
    waited_ns: int
    is_brief: bool
    """The job ended after a wait that is normal in start-up."""


Fact = (
    Mismatch | CrossedMessage | Absence | StoppedDevice | Cycle | AllInside | Gone | Failure | Stall | StartUp
)
