"""What happened: records, summaries, stragglers and hangs. Plain data and numpy; it never imports torch."""

from rankwise.logging._comms_logger import CommsLogger
from rankwise.logging._model.summary import SummaryKey
from rankwise.logging._render.columns import load
from rankwise.logging._render.scalars import scalars

__all__ = ["CommsLogger", "SummaryKey", "load", "scalars"]
