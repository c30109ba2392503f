"""Lists of hosts as schedulers and pdsh write them: `node[001,007-015],login2`."""

import itertools
import math
import re

from rankwise._common.errors import InputError

MAX_HOSTS = 100_000
_MAX_NAME = 320  # a user's name, an @ and the longest name that DNS allows

_NAME = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")


def expand(text: str) -> list[str]:
    """Every host that `text` names, in order, with zero padding kept."""
    hosts: list[str] = []
    position = 0
    while True:
        name = _NAME.match(text, position)
        if name is None or text[name.end() : name.end() + 1] not in ("", ","):
            raise InputError(f"{shorten(text)} is not a list of hosts such as n1,n2 or n[01-04,07]")
        hosts += _expand_name(name[0], room=MAX_HOSTS - len(hosts))
        position = name.end() + 1
        if position > len(text):
            return hosts


def shorten(text: str) -> str:
    """`text` in quotes, cut to a length that suits a message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def _expand_name(name: str, room: int) -> list[str]:
    pieces = _BRACKETS.split(name)
    literals, brackets = pieces[::2], [_ranges(piece) for piece in pieces[1::2]]
    widths = (max(max(width, len(str(span[-1]))) for span, width in ranges) for ranges in brackets)
    if sum(map(len, literals)) + sum(widths) > _MAX_NAME:
        raise InputError(f"{shorten(name)} is longer than a host's name can be ({_MAX_NAME} characters)")
    if math.prod(sum(len(span) for span, _ in ranges) for ranges in brackets) > room:
        raise InputError(f"{shorten(name)} takes the list past the limit of {MAX_HOSTS:,} hosts")
    choices = [[literals[0]]]
    for ranges, literal in zip(brackets, literals[1:], strict=True):
        choices.append([f"{number:0{width}}{literal}" for span, width in ranges for number in span])
    return ["".join(parts) for parts in itertools.product(*choices)]


def _ranges(text: str) -> list[tuple[range, int]]:
    """The numbers between one pair of brackets, each run with the width that it is padded to."""
    ranges = []
    for item in text.split(","):
        bounds = _RANGE.fullmatch(item)
        span = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else None
        if not (bounds and span):
            raise InputError(f"{shorten(item)} is not a number or a rising range such as 01-04")
        ranges.append((span, len(bounds[1])))
    return ranges
