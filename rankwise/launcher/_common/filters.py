"""`--include` and `--exclude`: `node1@node2:0,2` is all of node1 and two slots of node2."""

import re
from collections.abc import Iterator, Mapping, Sequence

from rankwise._common.errors import InputError
from rankwise._common.nodelist import expand, shorten
from rankwise._common.words import suggest
from rankwise.launcher._common.hostfile import MAX_RANKS, without_user

_FORM = "Expected HOST[:SLOT,SLOT...], joined by @, such as node1@node2:0,2."
_MAX_LISTED = 32


def select(
    hosts: Mapping[str, Sequence[int]], flag: str, text: str, source: str, meaning: str = ""
) -> dict[str, Sequence[int]]:
    """The slots that the filter leaves, in the order of `hosts`.

    For errors, `source` says where the hosts came from and `meaning` what a slot's number stands for.
    """
    try:
        named = _named_slots(hosts, text, source, meaning)
    except InputError as error:
        raise InputError(f"{flag} {shorten(text)}: {error} {_FORM}") from None
    keep = flag == "--include"
    chosen: dict[str, Sequence[int]] = {}
    for name, slots in hosts.items():
        if some := named.get(name):
            chosen[name] = [slot for slot in slots if (slot in some) == keep]
        elif (name in named) == keep:
            chosen[name] = slots
    if not any(chosen.values()):
        raise InputError(f"{flag} {shorten(text)} leaves no slot of {source} to run on. {_FORM}")
    return {name: slots for name, slots in chosen.items() if slots}


def _named_slots(
    hosts: Mapping[str, Sequence[int]], text: str, source: str, meaning: str
) -> dict[str, set[int] | None]:
    """The slots that the filter names on each host; None for all of them."""
    aliases = {without_user(name): name for name in hosts}
    named: dict[str, set[int] | None] = {}
    budget = 2 * MAX_RANKS
    for pattern, numbers in _items(text, hosts, aliases):
        for alias in [pattern] if pattern in aliases else _expand(pattern):
            if (name := alias if alias in hosts else aliases.get(alias)) is None:
                hint = f" {suggest(alias, aliases)}" if len(aliases) <= _MAX_LISTED else ""
                raise InputError(f"{shorten(alias)} is not a host of {source}.{hint}")
            if (budget := budget - 1 - len(numbers or ())) < 0:
                raise InputError(f"it names more than {2 * MAX_RANKS:,} hosts and slots.")
            if unknown := [number for number in numbers or () if number not in hosts[name]]:
                valid = _listing(hosts[name]) + meaning
                raise InputError(f"{name} has no slot {unknown[0]} in {source}: its slots are {valid}.")
            earlier = named.setdefault(name, set())
            if numbers is None:
                named[name] = None
            elif earlier is not None:
                earlier.update(numbers)
    return named


def _items(
    text: str, hosts: Mapping[str, object], aliases: Mapping[str, str]
) -> Iterator[tuple[str, list[int] | None]]:
    """Each item's host pattern, and its slots if it names any."""
    users = {name.rpartition("@")[0] for name in hosts} - {""}
    for item in map(str.strip, text.split("@")):
        if item in users and item not in aliases:
            continue  # splitting at @ also cuts user@host in two
        if item in aliases or ":" not in item:
            yield item, None
            continue
        pattern, _, slots = item.rpartition(":")
        numbers = [slot.strip() for slot in slots.split(",")]
        if bad := [slot for slot in numbers if not re.fullmatch(r"[0-9]{1,9}", slot)]:
            raise InputError(f"{shorten(bad[0])} is not a slot's number.")
        yield pattern.strip(), list(map(int, numbers))


def _expand(pattern: str) -> list[str]:
    try:
        return expand(pattern)
    except InputError as error:
        raise InputError(f"{error}.") from None


def _listing(slots: Sequence[int]) -> str:
    if len(slots) > _MAX_LISTED:
        return f"{slots[0]} to {slots[-1]}"
    return ",".join(map(str, slots)) or "none"
