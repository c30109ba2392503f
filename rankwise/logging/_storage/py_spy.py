"""Asks py-spy, where it is installed and allowed, for the stack of a rank that cannot write its own."""

import json
import os
import shutil
import subprocess
import sysconfig

from rankwise._common.stacks import may_sample, place

_TIMEOUT_SECONDS = 5.0


def holder_of_gil(pid: int) -> tuple[str, ...]:
    """Innermost last; empty if no thread holds the GIL, or py-spy cannot tell. The process is not paused."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not may_sample() or (program := shutil.which("py-spy", path=folders)) is None:
        return ()
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        frames = [frame for own in json.loads(done.stdout) if own["owns_gil"] for frame in own["frames"]]
        return tuple(place(own["filename"], own["line"], own["name"]) for own in frames[::-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        return ()
