"""The errors of an analysis, and a form of them that can be sent to another process and raised there."""

import traceback
from typing import NamedTuple

from rankwise._common.errors import InputError, RankwiseError

USE_POSITIONS = "To record each sample's position as its id, pass sample_indices=range(len(dataset))."


class AnalysisError(RankwiseError, RuntimeError):
    """The user's code raised, or a worker process died."""


class ErrorInfo(NamedTuple):
    """An exception as plain data, since the exception itself may not survive pickling."""

    kind: str
    message: str
    errno: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "ErrorInfo":
        if isinstance(error, InputError):
            return cls("input", str(error))
        if isinstance(error, RankwiseError):
            return cls("analysis", str(error))
        if isinstance(error, OSError) and error.errno:
            return cls("os", str(error).removeprefix(f"[Errno {error.errno}] "), error.errno)
        return cls("analysis", _traceback(error))

    def exception(self, origin: str = "") -> Exception:
        message = origin + self.message
        if self.kind == "os":
            return OSError(self.errno, message)
        return InputError(message) if self.kind == "input" else AnalysisError(message)


def user_code_error(source: str, span: range, error: BaseException) -> AnalysisError:
    """The error for user code that raised. The traceback is in the message, so that every rank shows it."""
    return AnalysisError(f"{source} failed on {samples(span)}:\n{_traceback(error)}")


def samples(span: range) -> str:
    """Positions in the dataset, as messages name them."""
    if len(span) > 1:
        return f"samples {span[0]} to {span[-1]}"
    return f"sample {span[0]}" if span else "an empty shard"


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
