"""Asks a process of its own what the job's communication logs say.

So the launcher never imports numpy, and neither a large analysis nor a stalled log folder holds it up.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator

from rankwise.launcher._common.processes import signal_group, start_thread
from rankwise.launcher._common.protocol import AgentSpec
from rankwise.launcher._plan.commands import python_command

_FOLLOW_AFTER = 5.0  # no call can count as stuck sooner, and the ranks need the cores to start
_EXPLAIN_TIMEOUT = 30.0


class Diagnosis:
    """`module` has the `main` of that process. `notify` gets each hang, and its end, as they happen."""

    def __init__(self, module: str, spec: AgentSpec, restarts: int, notify: Callable[[str], None]) -> None:
        self._environ = os.environ | {"TORCHELASTIC_RESTART_COUNT": str(restarts)}
        self._module, self._notify = module, notify
        self._arguments = spec.log_dir, repr(time.time()), str(spec.world_size), spec.job_id
        self._follow_at: float | None = time.monotonic() + _FOLLOW_AFTER
        self._follower: subprocess.Popen[bytes] | None = None
        self._advice = f"Try `rankwise report {shlex.quote(spec.log_dir)}`."

    def tick(self) -> None:
        if self._follow_at is not None and time.monotonic() >= self._follow_at:
            self._follow_at = None
            try:
                self._follower = self._start("follow")
            except OSError as error:
                self._notify(f"Hangs will not be reported ({error.strerror}). {self._advice}")
            else:
                start_thread(self._relay, self._follower)

    def stop(self) -> None:
        follower, self._follower, self._follow_at = self._follower, None, None
        if follower is not None and follower.returncode is None:
            signal_group(follower.pid, signal.SIGKILL)

    def explain(self) -> str:
        """The diagnosis of a job that has failed."""
        try:
            process = self._start("explain")
        except OSError as error:
            return f"No diagnosis ({error.strerror}). {self._advice}"
        try:
            output, _ = process.communicate(timeout=_EXPLAIN_TIMEOUT)
        except subprocess.TimeoutExpired:
            return f"No diagnosis: reading the logs takes over {_EXPLAIN_TIMEOUT:g} s. {self._advice}"
        finally:
            process.kill()
        texts = list(_texts(output.splitlines()))
        return texts[0] if texts else f"No diagnosis: reading the logs failed. {self._advice}"

    def _start(self, task: str) -> subprocess.Popen[bytes]:
        """In a session of its own, out of reach of Ctrl-C. Its input closes if the launcher is killed."""
        command = python_command(self._module, task, *self._arguments)
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=self._environ, start_new_session=True)

    def _relay(self, follower: subprocess.Popen[bytes]) -> None:
        with follower:
            for text in _texts(follower.stdout or ()):
                self._notify(text)
        if self._follower is not None:
            self._notify(f"Hangs are no longer reported, since reading the logs failed. {self._advice}")


def _texts(lines: Iterable[bytes]) -> Iterator[str]:
    for line in lines:
        with contextlib.suppress(ValueError):  # a site's start-up hook may print
            yield str(json.loads(line))
