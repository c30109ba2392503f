"""The lines of a report on the run's status and its problems, for the terminal and for the page."""

from collections.abc import Iterator

from rankwise import _words
from rankwise.logging._model.summary import Problem, Summary

_MAX_FRAMES = 8


def heading(summary: Summary) -> list[str]:
    return []


def stack_lines(problem: Problem) -> Iterator[str]:
    for entry in problem.stacks:
        yield f"{_words.ranks(entry.ranks).capitalize()}, innermost last:"
        yield from (f"  {_words.printable(frame)}" for frame in entry.frames[-_MAX_FRAMES:])
