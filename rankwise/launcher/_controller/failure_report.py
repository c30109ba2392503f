"""The failure report: which rank made the job fail, how it ended, and its last lines of output."""

import dataclasses
import re
import signal
from collections.abc import Sequence

from rankwise._common import words

_LINES, _LINE_WIDTH = 20, 500
_CAUSES = {
    "SIGKILL": "out of memory? See `dmesg` on that host, or the scheduler's limit",
    "SIGSEGV": "a segmentation fault in native code; PYTHONFAULTHANDLER=1 shows where",
    "SIGBUS": "shared memory is full? See `df /dev/shm`; or a mapped file has changed",
    "SIGABRT": "native code gave up, as after a failed assertion or a collective's time-out",
    "SIGILL": "a library was built for another kind of processor",
    "SIGFPE": "an integer division by zero in native code",
    "SIGTERM": "not sent by the launcher: by the scheduler, or by a person?",
    "SIGINT": "not sent by the launcher: an uncaught KeyboardInterrupt?",
    "SIGXCPU": "it reached its limit of CPU time; see `ulimit -t`",
    "SIGXFSZ": "a file reached its limit of size; see `ulimit -f`",
    "SIGPIPE": "it wrote to a pipe or socket that was closed",
}
# How gloo, NCCL and torch's store say that another rank has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|ncclRemoteError|Failed to recv, got 0 bytes"
)
# How argparse, click, absl, fire and transformers refuse the argument, or a script that reads sys.argv[1].
_REFUSED_LOCAL_RANK = re.compile(
    r"(unrecognized|unknown|no such|not used|could not|invalid)\b.*(--|flag ')local[-_]rank", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class RankFailure:
    """A rank that failed before the launcher stopped it. A negative status is a signal."""

    rank: int
    host: str
    status: int
    tail: bytes
    log: str

    @property
    def last_lines(self) -> list[str]:
        """Of a progress bar, only the last frame is kept."""
        lines = self.tail.decode(errors="replace").rstrip().split("\n")[-_LINES:]
        frames = (line.rstrip("\r").rpartition("\r")[2] for line in lines if self.tail.strip())
        return [frame if len(frame) <= _LINE_WIDTH else frame[:_LINE_WIDTH] + "..." for frame in frames]

    @property
    def lost_a_peer(self) -> bool:
        """A dying rank closes its sockets before it exits, so a peer that then fails may exit first."""
        return self.status in (1, -signal.SIGABRT) and any(map(_LOST_PEER.search, self.last_lines))


def describe_status(status: int) -> str:
    name = _signal_name(-status if status < 0 else status - 128)
    cause = f" ({_CAUSES[name]})" if name in _CAUSES else ""
    if status < 0:
        return f"was killed by {name}{cause}"
    wrapped = f", as a shell does when its command gets {name}{cause}" if cause else ""
    return f"exited with status {status}{wrapped}"


def summarize(
    failures: Sequence[RankFailure], stopped: int, added_local_rank: bool = False
) -> tuple[int, str]:
    """The job's exit status and report, from the first rank that did not merely lose a peer."""
    if not failures:
        return 0, ""
    first = next((failure for failure in failures if not failure.lost_a_peer), failures[0])
    lines = [f"rank {first.rank} on {first.host} {describe_status(first.status)}."]
    if first.last_lines:
        lines += ["Its last lines:", *(f"  | {line}".rstrip() for line in first.last_lines)]
    if first.log:
        lines.append(f"Its log: {first.log}")
    if added_local_rank and any(map(_REFUSED_LOCAL_RANK.search, first.last_lines)):
        lines.append(
            "The launcher added --local_rank=N to the script's arguments, as DeepSpeed does and torchrun "
            "does not. Put --no_local_rank before the script to leave it out."
        )
    if first.lost_a_peer:
        lines.append("It lost its connection to another rank, which may have ended early or be cut off.")
    if others := sorted(failure.rank for failure in failures if failure is not first):
        lines.append(f"Also failed: {words.ranks(others)}.")
    if stopped:
        lines.append(f"The launcher stopped {stopped} other rank{'s' * (stopped > 1)}.")
    return first.status if first.status > 0 else 128 - first.status, "\n".join(lines)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
