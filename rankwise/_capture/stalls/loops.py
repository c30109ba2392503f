"""Reads from bytecode whether the loop that a thread is running does work, or only polls."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

from rankwise._common.stacks import Stack, is_users


class Loop(NamedTuple):
    offsets: range
    iterates: bool
    """It is a `for` loop."""
    assigns: bool
    """It is the user's, and assigns something, as `while not os.path.exists(path): sleep(1)` does not."""
    computes: bool
    """It can end, and does more than test its condition."""


def loop_between(before: Stack, after: Stack) -> Loop | None:
    """The innermost loop that a thread has stayed in from one sample to the next."""
    shared = []
    for old, new in zip(before, after, strict=False):
        if (old.address, old.code) != (new.address, new.code):
            break
        shared.append((new.code, old.offset, new.offset))
        if old.offset != new.offset:
            break
    for code, first, second in reversed(shared):
        for loop in _loops(code):
            if first in loop.offsets and second in loop.offsets:
                return loop
    return None


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[Loop]:
    """The shortest first."""
    steps, loops = list(dis.get_instructions(code)), []
    catches = any(step.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY") for step in steps)
    for jump in steps:
        if "JUMP" in jump.opname and isinstance(jump.argval, int) and jump.argval <= jump.offset:
            offsets = range(jump.argval, jump.offset + 1)
            names = [
                step.opname for step in steps if step.offset in offsets and step.opname != "EXTENDED_ARG"
            ]
            assigns = any(name.startswith("STORE_") for name in names)
            can_end = catches or any(("JUMP" in name and "_IF_" in name) or "YIELD" in name for name in names)
            computes = can_end and (assigns or "POP_TOP" in names)
            loops.append(
                Loop(offsets, names[0] == "FOR_ITER", assigns and is_users(code.co_filename), computes)
            )
    return sorted(loops, key=lambda loop: len(loop.offsets))
