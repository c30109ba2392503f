"""Wording for messages: sizes, durations, lists of ranks, and suggestions for a misspelt name."""

import difflib
from collections.abc import Iterable

_UNITS = ("B", "KB", "MB", "GB", "TB", "PB", "EB")
_MAX_SPANS = 8


def size(nbytes: int) -> str:
    """As DeepSpeed writes it, since programs read `msg_size_str`: `4.0 KB`, and `0B`."""
    if nbytes == 0:
        return "0B"
    unit = (nbytes.bit_length() - 1) // 10
    return f"{round(nbytes / 1024**unit, 2)} {_UNITS[unit]}"


def rough_size(nbytes: float) -> str:
    """In the same units, with the digits that a measurement deserves: `1.4 GB`, `310 MB`."""
    unit = min(max(int(nbytes).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    number = nbytes / 1024**unit
    return f"{number:,.{int(number < 100 and unit > 0)}f} {_UNITS[unit]}"


def duration(nanoseconds: float) -> str:
    for unit, length in (("h", 3600e9), ("min", 60e9), ("s", 1e9)):
        if nanoseconds >= 2 * length:
            return f"{nanoseconds / length:,.0f} {unit}"
    milliseconds = nanoseconds / 1e6
    return f"{milliseconds:,.0f} ms" if milliseconds >= 10 else f"{milliseconds:.2g} ms"


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0 and 2`, `ranks 0-7, 12 and 16-23`."""
    ordered = sorted(set(numbers))
    spans: list[list[int]] = []
    for number in ordered:
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    spans = [part for span in spans for part in ([span] if len(span) > 2 else [[n] for n in span])]
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans[:_MAX_SPANS]]
    if len(spans) > _MAX_SPANS:
        words.append(f"{sum(map(len, spans[_MAX_SPANS:])):,} more")
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(words)}"


def listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def nearest(found: str, choices: Iterable[str], cutoff: float = 0.5) -> str | None:
    """The choice that `found` is most likely a misspelling of, if any is similar enough."""
    return next(iter(difflib.get_close_matches(found, list(choices), n=1, cutoff=cutoff)), None)


def suggest(found: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one, then all of them."""
    names = sorted(choices)
    guess = f"Did you mean {name!r}? " if (name := nearest(found.lower(), names)) else ""
    return f"{guess}Choices: {', '.join(names)}."


def shortened(text: str, length: int) -> str:
    """At most that long. It is cut between two words, unless that would lose most of it."""
    if len(text) <= length:
        return text
    end = text.rfind(" ", length // 2, length - 3)
    return f"{text[: end if end > 0 else length - 4]} ..."


def counted(count: float, noun: str) -> str:
    """`1 step`, `1,200 steps`."""
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
