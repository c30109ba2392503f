"""The facts of one finding, before they are put into words."""

from dataclasses import dataclass
from typing import Literal

from rankwise.logging._model.summary import Cause


@dataclass(frozen=True)
class Span:
    """The part of the run that a figure covers."""

    steps: tuple[int, int] | None
    """The first and the last."""
    ns: float
    began_later: bool = False
    """The slowdown was not there before this."""
    has_ended: bool = False


@dataclass(frozen=True)
class Stops:
    count: int
    ns: float
    """How long one lasts."""
    steps_apart: float | None


@dataclass(frozen=True)
class Slowdown:
    cause: Cause
    positions: list[int]
    """In the job's logs."""
    share: float
    span: Span
    against: Literal["peers", "before", "nothing", "in turn"]
    """What these ranks were compared with. `in turn` is for lateness that moves from rank to rank."""
    ns_per_step: float | None = None
    where: str | None = None
    stops: Stops | None = None
    ratio: float | None = None
    """Of their work, batches or transfer time to the others'."""
    label: str = ""
    """Of the groups concerned."""
