"""Tells from a frame's instruction whether its thread is in a call that waits for the device.

A thread gives up the GIL in such a call, so a stack sample finds it there. Nothing of torch's is wrapped or
switched on for this.
"""

import bisect
import dis
import functools
import sys
from types import CodeType
from typing import NamedTuple

from rankwise.accelerator._torch import COPY_METHODS


class Wait(NamedTuple):
    kind: str = ""
    """One of the ledger's `WAITS`, `asleep`, or empty."""
    call: str = ""
    may_be_brief: bool = False
    """Whether the same call often returns at once, like `to()` with a dtype."""


_NAMES = {
    "sync": "item tolist nonzero argwhere masked_select _unique2 unique_consecutive equal allclose "
    "is_nonzero bincount float int bool synchronize",
    "asleep": "sleep acquire read readinto readline recv recv_into poll select",
}
_CALLS = {name: Wait(kind, f"{name}()") for kind, names in _NAMES.items() for name in names.split()}
_CALLS |= {
    name: Wait("copy", f"{name}()", True) for name in ("to", "copy_", "tensor", "as_tensor", *COPY_METHODS)
}
_CALLS |= {"cpu": Wait("copy", "cpu()", True), "repeat_interleave": Wait("sync", "repeat_interleave()", True)}
_BUILTINS = "float", "int", "bool"  # as methods, they only convert a tensor
_TRUTH = Wait("sync", "a test of a tensor's truth")
_MASK = Wait("sync", "indexing by a mask", True)
_TESTS = "TO_BOOL", "UNARY_NOT", "POP_JUMP_IF_", "POP_JUMP_FORWARD_IF_", "JUMP_IF_"

FUNCTIONS = {
    "synchronize": Wait("sync", "synchronize()"),
    "_tensor_str": Wait("sync", "printing a tensor"),
    "empty_cache": Wait("empty_cache", "empty_cache()"),
}
"""torch's own functions, anywhere between the program's line and the innermost frame."""


@functools.lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(4096)
def wait_at(code: CodeType, offset: int) -> Wait:
    found = _instructions(code)
    if (place := bisect.bisect_right(found, offset, key=lambda own: own.offset) - 1) < 0:
        return Wait()
    name = found[place].opname
    if name.startswith(_TESTS):
        return _TRUTH
    if name in ("BINARY_SUBSCR", "STORE_SUBSCR") or (name, found[place].argrepr) == ("BINARY_OP", "[]"):
        return _MASK
    if (callee := _callee(found, place)) is None or not isinstance(callee.argval, str):
        return Wait()
    is_method = callee.opname in ("LOAD_METHOD", "LOAD_ATTR")
    return Wait() if is_method and callee.argval in _BUILTINS else _CALLS.get(callee.argval, Wait())


def _callee(found: list[dis.Instruction], place: int) -> dis.Instruction | None:
    """The instruction that loaded what this one calls: the last before those that made the arguments."""
    place -= found[place - 1].opname == "PRECALL"
    name, count = found[place].opname, found[place].arg or 0
    if name == "CALL_FUNCTION_EX":
        count = 2 if sys.version_info >= (3, 14) else 1 + count % 2
    elif name in ("CALL_FUNCTION_KW", "CALL_KW"):
        count += 1
    elif name not in ("PRECALL", "CALL", "CALL_FUNCTION", "CALL_METHOD"):
        return None
    for own in reversed(found[:place]):
        if count <= 0 and own.opname != "PUSH_NULL":
            return own if count == 0 else None
        count -= dis.stack_effect(own.opcode, own.arg) * (count > 0)
    return None
