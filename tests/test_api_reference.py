"""`docs/api.md` is generated from the docstrings. Renew it with `python tests/test_api_reference.py`."""

import enum
import importlib
import inspect
import re
from pathlib import Path

from support.public import MODULES, members, signature

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def entry(name, value, level):
    """A heading and the docstring, in which indented sections such as `Args:` become lists."""
    value = value.__func__ if isinstance(value, classmethod | staticmethod) else value
    is_function = inspect.isfunction(value)
    is_ours = (is_function or inspect.isclass(value)) and value.__module__.startswith("rankwise")
    yield f"{'#' * level} `{name}`"
    if is_function:
        parameters = re.sub(r"^\((self|cls)\b(, )?", "(", signature(value))
        yield f"```text\n{name}{parameters}\n```"
    if is_ours or isinstance(value, property):
        text = (inspect.getdoc(value) or "").removeprefix(object.__init__.__doc__)
        for paragraph in filter(None, text.split("\n\n")):
            title, _, items = paragraph.partition(":\n    ")
            pairs = (item.split(": ", 1) for item in items.replace("\n        ", " ").split("\n    "))
            yield "\n".join(f"- `{key}`: {text}" for key, text in pairs) if title == "Args" else paragraph
    elif level == 3:
        kind = value if inspect.isclass(value) else type(value)
        yield "torch's own." if kind.__module__.startswith("torch") else f"A `{kind.__name__}`."
    if is_ours and inspect.isclass(value) and issubclass(value, enum.Enum):
        yield ", ".join(f"`{member.name}`" for member in value)
    elif is_ours and inspect.isclass(value):
        for own, member in members(value):
            yield from entry(f"{name}.{own}", member, level + 1)


def page():
    parts = ["# API reference", "Generated from the docstrings by `python tests/test_api_reference.py`."]
    for module in map(importlib.import_module, MODULES):
        if module.__all__:
            parts += f"## `{module.__name__}`", inspect.getdoc(module)
        for name in sorted(module.__all__):
            parts += entry(name, getattr(module, name), 3)
    return "\n\n".join(parts) + "\n"


def test_the_reference_is_current():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())
