"""The hostfile: which hosts there are, and how many slots each has."""

import ipaddress
import re
from collections.abc import Iterable

from rankwise._common.errors import InputError
from rankwise._common.nodelist import MAX_HOSTS, expand, shorten
from rankwise.launcher._common.text import read_lines

MAX_SLOTS = 4096
MAX_RANKS = 1_000_000

_MAX_LINE = 100_000
_FORM = "Expected one host on a line, such as `node1 slots=4`, `node1:4`, `node1` or `node[1-4] slots=8`."
# No name may begin with a hyphen, which ssh would take for an option.
_NAME = re.compile(r"(?:\w[\w.+-]*@)*(?P<host>\w[\w.-]*|[0-9A-Fa-f:.]+(?:%[\w.-]+)?)")
_WORD = re.compile(r"(?:\[[^\[\]]*\]|\S)+")


def read_hostfile(path: str) -> dict[str, int]:
    """Each host's number of slots, in the file's order."""
    return parse_hostfile(read_lines(path, "hostfile", megabytes=8), path)


def parse_hostfile(lines: Iterable[str], path: str) -> dict[str, int]:
    slots: dict[str, int] = {}
    first_seen: dict[str, tuple[int, int]] = {}
    total = 0
    for number, line in enumerate(lines, 1):
        if not (content := line.partition("#")[0].strip()):
            continue
        try:
            names, count = _parse_line(content)
            if (total := total + len(names) * max(1, min(count, MAX_SLOTS))) > MAX_RANKS:
                raise InputError(f"the file has more than the limit of {MAX_RANKS:,} slots")
            for name in names:
                earlier, earlier_count = first_seen.setdefault(name, (number, count))
                if name in slots and (count, earlier_count) != (1, 1):
                    raise InputError(f"{name} is on line {earlier} too: give all its slots on one line")
                slots[name] = slots.get(name, 0) + count
                if slots[name] > MAX_SLOTS:
                    raise InputError(f"{name} has more than the limit of {MAX_SLOTS} slots")
            if len(slots) > MAX_HOSTS:
                raise InputError(f"the file has more than the limit of {MAX_HOSTS:,} hosts")
        except InputError as error:
            raise InputError(f"{path}, line {number}: {shorten(line.strip())}: {error}. {_FORM}") from None
    if not any(slots.values()):
        raise InputError(f"{path} has no host with a slot. {_FORM}")
    return slots


def _parse_line(content: str) -> tuple[list[str], int]:
    if len(content) > _MAX_LINE:
        raise InputError(f"the line is longer than the limit of {_MAX_LINE:,} characters")
    pattern, *settings = _WORD.findall("=".join(part.strip() for part in content.split("=")))
    if "=" in pattern:
        raise InputError("the line must begin with a host's name and a blank")
    counts = []
    if ":" in pattern and not _is_ipv6(pattern.rpartition("@")[2]):
        pattern, _, count = pattern.rpartition(":")
        counts.append(count)
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"{shorten(setting)} cannot follow a host's name")
        if key.lower() == "slots":
            counts.append(value)
    if settings and not counts:
        raise InputError(f"{shorten(settings[0])} does not give the slots")
    if len(counts) > 1:
        raise InputError("the slots are given twice")
    if counts and not re.fullmatch(r"[0-9]{1,18}", counts[0]):
        raise InputError(f"the slots must be a whole number, not {shorten(counts[0])}")
    if "," in re.sub(r"\[[^\[\]]*\]", "", pattern):
        raise InputError("a comma cannot be part of a host's name")
    names = expand(pattern)
    valid = _NAME.fullmatch(names[0])  # the others differ from it in digits only
    if not valid or not (re.match(r"\w[^:]*$", valid["host"]) or _is_ipv6(valid["host"])):
        raise InputError(f"{shorten(pattern)} is not a host's name")
    return names, int(counts[0]) if counts else 1


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def without_user(name: str) -> str:
    return name.rpartition("@")[2]
