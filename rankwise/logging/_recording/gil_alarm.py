"""Has `faulthandler` write every thread's stack once C code has held the GIL for some seconds.

`dump_traceback_later` would not do. There is only one, which may be the program's; a forked child hangs in it
at exit; and it fires when a suspended job resumes, reading stacks that are changing, which can crash.

The countdown here is an asynchronous read (POSIX aio) from a silent socket with a timeout. It starts again
after a suspension, and children do not inherit it. When it runs out, glibc calls faulthandler's handler on a
thread of its own, so no signal is sent and none of the program's system calls is interrupted.
"""

import _socket
import contextlib
import ctypes
import errno
import faulthandler
import os
import platform
import signal
import struct
import sys
import time
from ctypes import c_char, c_int, c_size_t, c_void_p

from rankwise._common.stacks import may_sample

SECONDS = 5
_MAX_PENDING = 4  # in a forked child, glibc may count on threads that are gone, and never finish one
_SIGEV_NONE, _SIGEV_THREAD = 1, 2


class _Request(ctypes.Structure):
    """glibc's `struct aiocb` on 64-bit Linux, as far as it is used."""

    _fields_ = (
        ("descriptor", c_int), ("_unused", c_int * 2), ("buffer", c_void_p), ("length", c_size_t),
        ("argument", c_size_t), ("_signal", c_int), ("notify", c_int), ("function", c_void_p),
        ("_rest", c_char * 256), ("byte", c_char),
    )  # fmt: skip


class GilAlarm:
    """A thread that does nothing else calls `postpone` several times in `SECONDS`, and then `close`."""

    def __init__(self, descriptor: int, number: int) -> None:
        self._library, self._number = ctypes.CDLL("librt.so.1"), number
        faulthandler.register(number, descriptor, all_threads=True)
        self._handler = _handler_of(number)
        self._requests: list[tuple[_Request, int]] = []
        """Each with the other end of its socket."""

    @classmethod
    def open(cls, descriptor: int) -> "GilAlarm | None":
        """None without glibc, or if the program handles every signal whose number we might borrow."""
        if not may_sample():
            return None
        if sys.platform != "linux" or sys.maxsize < 2**32 or platform.libc_ver()[0] != "glibc":
            return None
        free = (
            number for number in range(signal.SIGRTMAX - 5, signal.SIGRTMIN, -1) if not _handler_of(number)
        )
        return cls(descriptor, number) if (number := next(free, None)) else None

    def postpone(self) -> None:
        """The next countdown starts before the last one ends, since the GIL may be taken at any moment."""
        earlier = len(self._requests)
        if earlier < _MAX_PENDING:
            with contextlib.suppress(OSError):  # the process has no descriptor to spare just now
                self._start()
        self._cancel(earlier)

    def close(self) -> None:
        deadline = time.monotonic() + 0.5
        while self._requests and time.monotonic() < deadline:
            self._cancel(len(self._requests))
            time.sleep(0.001)
        for entry in self._requests:  # glibc may yet use it, even as Python exits
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(entry))
        if _handler_of(self._number) == self._handler:
            faulthandler.unregister(self._number)

    def _start(self) -> None:
        reading, writing = _socket.socketpair()
        reading.setblocking(True)
        reading.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVTIMEO, struct.pack("ll", SECONDS, 0))
        request = _Request(reading.detach(), length=1, argument=self._number, function=self._handler)
        request.buffer, request.notify = ctypes.addressof(request) + _Request.byte.offset, _SIGEV_THREAD
        self._requests.append((request, writing.detach()))
        self._library.aio_read(ctypes.byref(request))

    def _cancel(self, count: int) -> None:
        for entry in self._requests[:count]:
            request, writing = entry
            request.notify = _SIGEV_NONE
            self._library.shutdown(writing, _socket.SHUT_WR)  # closing would not do: a child may have a copy
            if self._library.aio_error(ctypes.byref(request)) != errno.EINPROGRESS:
                self._requests.remove(entry)
                os.close(request.descriptor)
                os.close(writing)


def _handler_of(number: int) -> int:
    """The address of a signal's handler, also of one that C code set; 0 for the default action."""
    return ctypes.PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", ctypes.pythonapi))(number) or 0
