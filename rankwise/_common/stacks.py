"""Reads other threads' Python stacks, and tells the user's code from libraries'."""

import contextlib
import functools
import gc
import os
import sys
import threading
from types import FrameType

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python3")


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


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE) and not filename.startswith(f"{_PACKAGE}_demo")


@functools.lru_cache(4096)
def is_users(filename: str) -> bool:
    """Whether a file is the program's own: not ours, not an installed library's and not generated code."""
    if filename.startswith(_PACKAGE):
        return not is_ours(filename)
    generated = filename.startswith(("<frozen ", "<eval_with_key>")) or "/torchinductor_" in filename
    return not generated and not any(folder in filename for folder in _LIBRARY_FOLDERS)


def place(filename: str, line: int, function: str) -> str:
    """`file:line in function`. A file under the working directory gets its relative path."""
    with contextlib.suppress(OSError):  # that directory has been deleted
        filename = filename.removeprefix(os.path.join(os.getcwd(), "") if os.getcwd() != "/" else "")
    return f"{filename}:{line} in {function}".encode(errors="backslashreplace").decode()
