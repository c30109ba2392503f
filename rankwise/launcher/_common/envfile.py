"""`.deepspeed_env`: variables for every rank. It is parsed once, and each host expands `$NAME` itself."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from rankwise._common.errors import InputError
from rankwise.launcher._common.text import read_lines

# A value is a sequence of parts: ("text", itself), ("variable", its name), or ("shell", an expansion for sh,
# its file and line). A value may be a secret, so no error quotes any part of one.
Part = Sequence[str]
Setting = tuple[str, Sequence[Part]]

_MAX_VALUE = 128 * 1024 - 1024  # Linux starts no process that has a longer variable
_MAX_TOTAL = 16 << 20
_FORM = 'Expected NAME=VALUE, such as `NCCL_DEBUG=INFO` or `export PATH="/opt/bin:$PATH"`.'
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_.-]{0,254})\s*=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:([A-Za-z_][A-Za-z0-9_]*)|\{([A-Za-z_][A-Za-z0-9_]*)\})")
_COMMENT = re.compile(r"\s#")
_CLOSERS = {"$(": ")", "${": "}"}
_ESCAPES = {'"': (r"\"", r"\\"), "": (r"\"", r"\\", r"\'")}  # inside double quotes, and outside any quotes


def read_settings(environ: Mapping[str, str]) -> list[Setting]:
    """The settings of the file in the home folder, then of the one in the working folder."""
    named = environ.get("DS_ENV_FILE", "").strip()
    name = os.path.expanduser(named or ".deepspeed_env")
    paths = [os.path.join(folder, name) for folder in (os.path.expanduser("~"), os.getcwd())]
    found = {os.path.realpath(path): path for path in paths if os.path.exists(path)}
    if named and not found:
        raise InputError(f"DS_ENV_FILE={named!r} is in neither the working folder nor the home folder.")
    return [each for path in found.values() for each in parse_settings(read_lines(path, "env file", 1), path)]


def parse_settings(lines: Iterable[str], path: str) -> list[Setting]:
    settings: list[Setting] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        where = f"{path}, line {number}"
        if len(line) > _MAX_VALUE:
            raise InputError(f"{where} is longer than the limit of {_MAX_VALUE:,} characters. {_FORM}")
        if not (assignment := _ASSIGNMENT.fullmatch(line)):
            raise InputError(f"{where}: this line does not set a variable. {_FORM}")
        try:
            settings.append((assignment[1], _parse_value(assignment[2], where)))
        except InputError as error:
            raise InputError(f"{where}: the value of {assignment[1]} {error}. {_FORM}") from None
    return settings


def _parse_value(spaced: str, where: str) -> list[Part]:
    """A value that begins with a quote follows the shell's quoting. In any other, quotes are plain text."""
    if re.match(r"\s+#", spaced):  # an empty value, then a comment
        return []
    value = spaced.strip()
    if value.startswith(("\u201c", "\u201d", "\u2018", "\u2019")):
        raise InputError("begins with a typographic quote: use \" or '")
    quoting, quote = value.startswith(("'", '"')), ""
    parts: list[Part] = [("variable", "HOME")] if value.startswith("~/") else []
    plain: list[str] = []
    position = len(parts)
    while position < len(value):
        character, pair = value[position], value[position : position + 2]
        part: Part | None = None
        end = position + 1
        if quoting and character in (quote or "'\""):
            quote = "" if quote else character
        elif quote == "'":
            plain.append(character)
        elif not quote and _COMMENT.match(pair):
            plain = list("".join(plain).rstrip()) if value[position - 1].isspace() else plain
            break
        elif pair == "\\$" or (quoting and pair in _ESCAPES[quote]):
            plain.append(pair[1])
            end += 1
        elif variable := _VARIABLE.match(value, position):
            part, end = ("variable", variable[1] or variable[2]), variable.end()
        elif pair in _CLOSERS:
            end = _closing(value, position)
            part = ("shell", value[position:end], where)
        else:
            plain.append(character)
        if part is not None:
            parts += [("text", "".join(plain)), part]
            plain = []
        position = end
    if quote:
        raise InputError(f"lacks its closing {quote}")
    return [part for part in (*parts, ("text", "".join(plain))) if part[1]]


def _closing(value: str, start: int) -> int:
    """The position just past the bracket that closes the `$(` or `${` at `start`."""
    opener, closer = value[start + 1], _CLOSERS[value[start : start + 2]]
    depth, quote = 0, ""
    for position in range(start + 1, len(value)):
        character = value[position]
        if character in (quote or "'\""):
            quote = "" if quote else character
        elif not quote:
            depth += (character == opener) - (character == closer)
            if depth == 0:
                return position + 1
    raise InputError(f"lacks the {closer} that closes its ${opener}")


def apply_settings(settings: Iterable[Setting], environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` with the settings applied in order, so that each can use the ones before it."""
    result, total = dict(environ), 0
    for name, parts in settings:
        value = ""
        for kind, text, *where in parts:
            if kind == "shell":
                value += _expand_in_shell(name, text, where[0], result)
            else:
                value += text if kind == "text" else result.get(text, "")
            if len(value) > _MAX_VALUE:
                raise InputError(f"The env file makes {name} longer than {_MAX_VALUE:,} characters.")
        if (total := total + len(value)) > _MAX_TOTAL:
            raise InputError(f"The env file's values add up to more than {_MAX_TOTAL >> 20} MB, at {name}.")
        result[name] = value
    return result


def runs_commands(setting: Setting) -> bool:
    return any(part[0] == "shell" for part in setting[1])


def _expand_in_shell(name: str, expansion: str, where: str, environ: Mapping[str, str]) -> str:
    script = f'value="{expansion}" && printf %s "$value"'
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    done = subprocess.run([shell, "-c", script], env=environ, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise InputError(
            f"{where}: the $(...) or ${{...}} in the value of {name} ended with status {done.returncode}. "
            "Run it in a shell to see why, or put the value in single quotes if it is plain text."
        )
    return os.fsdecode(done.stdout.replace(b"\0", b""))
