"""Questions about stored frames, which are text: `file:line in function`, and perhaps `: source`."""

import re

from rankwise._common.stacks import is_users
from rankwise.logging._model.records import Frames

_FILE = re.compile(r"(.*?):\d+ in ")
_OURS = re.compile(r"(^|/)rankwise/(_capture|_common|comm|logging|accelerator|analyzer|testing)/")
_ENVIRONMENT = re.compile(r"^[^:]*(-packages|/lib/python3[.\dt]*)/")
_PACKAGE = re.compile(r".*-packages/(\w+)")


def _file(frame: str) -> str:
    return found[1] if (found := _FILE.match(frame)) else frame


def without_ours(frames: Frames) -> Frames:
    """They may come from another installation than this one, so the path's beginning says nothing."""
    return tuple(frame for frame in frames if not _OURS.search(_file(frame)))


def of_user(frames: Frames) -> Frames:
    return tuple(frame for frame in without_ours(frames) if is_users(_file(frame)))


def innermost_of_user(frames: Frames) -> str:
    return "".join(of_user(frames)[-1:])


def line_of(frames: Frames) -> str:
    """The frame that says most: the innermost of the user's, or else the innermost."""
    return innermost_of_user(frames) or shortened("".join(without_ours(frames)[-1:]))


def shortened(frame: str) -> str:
    """A library's frame, without the path of the environment."""
    return _ENVIRONMENT.sub("", frame)


def library_of(frame: str) -> str:
    return found[1] if (found := _PACKAGE.match(_file(frame))) else "Python"


def passes_through(frames: Frames, site: Frames) -> bool:
    """Whether a stack is inside the call that was made at `site`."""
    return bool(site) and all(any(f"{frame}: ".startswith(f"{own}: ") for frame in frames) for own in site)
