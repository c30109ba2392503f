"""Errors that a user can mend. The command line prints them as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class RankwiseError(Exception):
    """The base of every error whose message names a cause and a fix."""


class InputError(RankwiseError, ValueError):
    """An argument, a variable or a file holds something that cannot be used."""


class SetupError(RankwiseError, RuntimeError):
    """Something that the request needs is absent, or has not been started."""


def suggest(found: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one, then all of them."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(found.lower(), names, n=1, cutoff=0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choices: {', '.join(names)}."
