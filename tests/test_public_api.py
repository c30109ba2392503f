"""Programs written against a release keep working: no public name, argument or flag may go or change.

`public_api.txt` lists them. After adding one on purpose, renew it with `python tests/test_public_api.py`.
"""

import contextlib
import enum
import importlib
import inspect
import io
import re
from pathlib import Path

from rankwise.cli import _COMMANDS, main
from support.public import MODULES, members, signature

PINNED = Path(__file__).with_name("public_api.txt")


def describe(path, value):
    if inspect.isfunction(value):
        yield path + signature(value)
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in value)
    elif inspect.isclass(value) and value.__module__.startswith("rankwise"):
        yield path
        for name, member in members(value):
            yield from describe(f"{path}.{name}", member)
    else:
        yield path


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for command in _COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        headings = re.findall(
            r"^  (-\S.*?)(?:  |$)", re.sub(r"\x1b\[[0-9;]*m", "", text.getvalue()), re.MULTILINE
        )
        flags = {flag for heading in headings for flag in re.findall(r"(?<!\S)--?[\w-]+", heading)}
        yield from (f"rankwise {command} {flag}" for flag in sorted(flags))


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
