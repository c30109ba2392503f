"""Runs the user's `--exec` command beside the watch, which it can neither hold up nor end."""

import contextlib
import subprocess
import sys
import tempfile
import time
from typing import IO

from rankwise._common import words

_MAX_OUTPUT_BYTES = 16_384
_WAIT_SECONDS = 60.0


class Hooks:
    def __init__(self, command: str) -> None:
        self._command = command
        self._running: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []

    def start(self, summary_json: str) -> None:
        """The shell gets the user's own words alone. All that comes from a log is on standard input."""
        try:
            with tempfile.TemporaryFile() as given:
                given.write(f"{summary_json}\n".encode())
                given.seek(0)
                output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `reap`)
                process = subprocess.Popen(
                    self._command, shell=True, stdin=given, stdout=output, stderr=output
                )
        except OSError as error:
            _say(f"the --exec command could not start: {error.strerror}.")
        else:
            self._running.append((process, output))

    def reap(self) -> None:
        """Pass on what the commands that have ended printed, and say if they failed."""
        for process, output in [own for own in self._running if own[0].poll() is not None]:
            self._running.remove((process, output))
            with output:
                output.seek(0)
                for line in output.read(_MAX_OUTPUT_BYTES).decode(errors="replace").splitlines():
                    print(words.printable(line), file=sys.stderr)
                if output.read(1):
                    _say("the rest of the --exec command's output is left out.")
            if process.returncode:
                _say(f"the --exec command ended with status {process.returncode}.")

    def finish(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        for process, _ in self._running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        self.reap()
        for process, _ in self._running:
            _say(f"the --exec command is still running, as process {process.pid}.")


def _say(text: str) -> None:
    print(f"rankwise watch: {text}", file=sys.stderr)
