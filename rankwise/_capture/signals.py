"""Has the signal that ends a process leave a mark in its log, so that a report can tell who died first.

A launcher stops the other ranks within milliseconds of a death, and no log is written that often. But it
stops them with SIGTERM, so the rank that has no such mark is the one that died. No Python handler is
installed: it would replace the program's, and could not run while the main thread is stuck in C code.
"""

import faulthandler
import os
import re
import signal
import sys

from rankwise._common import process, stacks
from rankwise._common.signal_notices import notices

_FATAL = signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL


class SignalMarks:
    """Handlers are never removed, since that would also remove any that the program has installed since.

    They write to two descriptors of our own, which lead either to the log or nowhere.
    """

    def __init__(self) -> None:
        self._nowhere = self._unhandled = self._handled = -1

    def install(self) -> None:
        if self._nowhere >= 0 or process.is_interactive() or not stacks.may_sample():
            return
        self._nowhere = os.open(os.devnull, os.O_WRONLY | os.O_NONBLOCK)
        self._unhandled, self._handled = os.dup(self._nowhere), os.dup(self._nowhere)
        # These write the receiving thread's stack, and then let the signal take its course.
        if _is_unhandled(signal.SIGTERM):
            faulthandler.register(signal.SIGTERM, self._unhandled, all_threads=False, chain=True)
        if not faulthandler.is_enabled() and all(map(_is_unhandled, _FATAL)):
            options = {"c_stack": False} if sys.version_info >= (3, 14) else {}
            faulthandler.enable(self._unhandled, all_threads=False, **options)
        notices.log_to(self._handled)

    def lead_to(self, descriptor: int | None, *, handled_too: bool = False) -> None:
        """A process goes on after a signal that it handles, so those must not wait for a slow disk."""
        for own, is_wanted in ((self._unhandled, True), (self._handled, handled_too)):
            if own >= 0:
                target = descriptor if descriptor is not None and is_wanted else self._nowhere
                os.dup2(target, own, inheritable=False)


def _is_unhandled(number: int) -> bool:
    """Python does not know of a handler that C code has installed, as MPI and Java do. Linux does."""
    caught = re.search(r"^SigCgt:\s*(\w+)", process.kernel_text("/proc/self/status"), re.MULTILINE)
    return signal.getsignal(number) == signal.SIG_DFL and not (
        caught and int(caught[1], 16) >> number - 1 & 1
    )
