"""Finds where in the program a call is made, and keeps a table of those places."""

import sys
from types import CodeType, FrameType

from rankwise._common.stacks import is_ours, is_users, place
from rankwise.logging._model.records import MAX_SITES, Frames

_DEPTH = 3  # a program often makes all of its calls through one helper, whose own line says little
_INTERVAL_NS, _BURST = 200_000, 512
_MAX_KEYS = 4096
_WRAPPERS = ("/distributed_c10d.py", "/c10d_logger.py", "/torch/_ops.py")


class Sites:
    """A site is the innermost run of the user's frames or, on a thread that has none, of a library's.

    Reading frames has a cost, so beyond a burst it is done for one call in each `_INTERVAL_NS`. The rest get
    no site: that of a similar call could be the wrong line.
    """

    def __init__(self) -> None:
        self.table: list[Frames] = [()]
        self.due = 0
        """Until then, `look_up` is not to be called."""
        self._codes: dict[tuple[object, ...], int] = {(): 0}
        self._kept: list[CodeType] = []
        self._is_users: dict[str, bool] = {}

    def look_up(self, now: int) -> int:
        """The position in `table` of the site of the call that this thread is making."""
        self.due = max(self.due, now - _BURST * _INTERVAL_NS) + _INTERVAL_NS
        known, frames = self._is_users, list[FrameType]()
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            name = frame.f_code.co_filename
            if known[name] if name in known else known.setdefault(name, is_users(name)):
                frames.append(frame)
                if len(frames) == _DEPTH:
                    break
            elif frames:
                break
            frame = frame.f_back
        frames = frames or _in_libraries(sys._getframe(2))
        key = tuple([(id(own.f_code), own.f_lasti) for own in frames])
        code = self._codes.get(key)
        return self._add(key, frames) if code is None else code

    def _add(self, key: tuple[object, ...], frames: list[FrameType]) -> int:
        if len(self._codes) >= _MAX_KEYS:
            return 0
        site = tuple(_place(frame.f_code, frame.f_lineno) for frame in reversed(frames))
        if site not in self.table and len(self.table) < MAX_SITES:
            self.table.append(site)
        self._kept += [frame.f_code for frame in frames]  # or other code could come to have the same id
        return self._codes.setdefault(key, self.table.index(site) if site in self.table[:MAX_SITES] else 0)


def _place(code: CodeType, line: int | None) -> str:
    return place(code.co_filename, line or code.co_firstlineno, code.co_name)


def _in_libraries(frame: FrameType | None) -> list[FrameType]:
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _DEPTH:
        if not (is_ours(name := frame.f_code.co_filename) or name.endswith(_WRAPPERS)):
            frames.append(frame)
        frame = frame.f_back
    return frames
