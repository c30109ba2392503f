"""Reads other threads' Python stacks, and tells the user's code from libraries'."""

import contextlib
import functools
import gc
import os
import re
import sys
import threading
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python3")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(\w+)")
_CONSOLE_SCRIPT = re.compile(rb"^from (\w+)[\w.]* import \w+\s+if __name__", re.MULTILINE)
_RUNNERS = {"IPython", "_pytest", "accelerate", "coverage", "debugpy", "deepspeed", "ipykernel_launcher"}
_RUNNERS |= {"marimo", "pytest", "rankwise", "ray", "submitit", "torch"}
"""Packages whose scripts only run someone else's program."""


def may_sample() -> bool:
    """Whether stacks may be read while the program runs. `RANKWISE_SAMPLING=0` forbids it."""
    return os.environ.get("RANKWISE_SAMPLING", "").strip().lower() not in ("0", "false", "no", "off")


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame, by the thread's id. For this thread, the innermost that is not ours.

    A frame keeps its tensors alive, even after its function has returned. The caller's own frame would form a
    cycle with the result, and so keep every thread's tensors until the next garbage collection.
    """
    # Before Python 3.11.9, a collection inside `_current_frames` can deadlock the interpreter.
    pause = sys.version_info < (3, 11, 9) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pause:
            gc.enable()
    own: FrameType | None = frames.pop(threading.get_ident())
    while own is not None and is_ours(own.f_code.co_filename):
        own = own.f_back
    if own is not None:
        frames[threading.get_ident()] = own
    return frames


class Position(NamedTuple):
    """Where a frame was. `address` stays the same for one invocation, and a later one may get it too."""

    code: CodeType
    line: int
    offset: int
    address: int


Stack = tuple[Position, ...]


def stacks_of(threads: Iterable[threading.Thread]) -> dict[threading.Thread, Stack]:
    """Innermost last. No frame is kept, since it would keep the program's tensors alive."""
    frames, found = current_frames(), {}
    for thread in threads:
        frame, stack = frames.get(thread.ident or 0), []
        while frame is not None:
            stack.append(Position(frame.f_code, frame.f_lineno or 0, frame.f_lasti, id(frame)))
            frame = frame.f_back
        found[thread] = tuple(stack[::-1])
    return found


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE) and not filename.startswith(f"{_PACKAGE}_demo")


def package_of(filename: str) -> str:
    """The installed package that a file belongs to, if any."""
    return found[1] if (found := _INSTALLED.match(filename)) else ""


@functools.lru_cache(4)
def _package_run_by(script: str) -> str:
    """Of `python -m trainer`, of a command that pip has installed, or of a file that lies in a package."""
    package = package_of(script)
    if not package and os.path.basename(os.path.dirname(script)) == "bin":
        with contextlib.suppress(OSError), open(script, "rb") as file:
            package = found[1].decode() if (found := _CONSOLE_SCRIPT.search(file.read(1024))) else ""
    return "" if package in _RUNNERS else package


def _is_in_the_scripts_package(filename: str) -> bool:
    return package_of(filename) == (_package_run_by("".join(sys.argv[:1])) or None)


@functools.lru_cache(4096)
def is_users(filename: str) -> bool:
    """Whether a file is the program's own: not ours, not a library's and not generated code."""
    if filename.startswith(_PACKAGE):
        return not is_ours(filename)
    generated = filename.startswith(("<frozen ", "<eval_with_key>")) or "/torchinductor_" in filename
    is_library = any(folder in filename for folder in _LIBRARY_FOLDERS)
    return _is_in_the_scripts_package(filename) or not (generated or is_library)


def place(filename: str, line: int, function: str) -> str:
    """`file:line in function`. A file under the working directory gets its relative path."""
    if _is_in_the_scripts_package(filename):  # so that a reader, too, takes it for the program's own
        filename = filename.rpartition("-packages/")[2]
    with contextlib.suppress(OSError):  # that directory has been deleted
        filename = filename.removeprefix(os.path.join(os.getcwd(), "") if os.getcwd() != "/" else "")
    return f"{filename}:{line} in {function}".encode(errors="backslashreplace").decode()
