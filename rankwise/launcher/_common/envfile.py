"""`.deepspeed_env`: variables for every rank. It is parsed once, and each host expands `$NAME` itself."""

import os
import subprocess
from collections.abc import Iterable, Mapping

from rankwise._common.errors import InputError
from rankwise.launcher._common.envline import Setting, parse_line
from rankwise.launcher._common.text import read_lines

_MAX_VALUE = 128 * 1024 - 1024  # Linux starts no process that has a longer variable
_MAX_TOTAL = 16 << 20
_FORM = 'Expected NAME=VALUE, such as `NCCL_DEBUG=INFO` or `export PATH="/opt/bin:$PATH"`.'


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
    names: set[str] = set()
    for number, line in enumerate(map(str.strip, lines), 1):
        where = f"{path}, line {number}"
        if len(line) > _MAX_VALUE:
            raise InputError(f"{where} is longer than the limit of {_MAX_VALUE:,} characters. {_FORM}")
        try:
            for setting in parse_line(line, where, names):
                settings.append(setting)
                names.add(setting[0])
        except InputError as error:
            raise InputError(f"{where}: {error}. {_FORM}") from None
    return settings


def apply_settings(settings: Iterable[Setting], environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` with the settings applied in order, so that each can use the ones before it."""
    result, total = dict(environ), 0
    for name, parts in settings:
        value = ""
        for kind, text, *where in parts:
            if kind == "shell":
                value += _expand_in_shell(name, text, where[0], result)
            elif kind == "home":
                value += result.get("HOME", text) if text == "~" else os.path.expanduser(text)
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
            f"{where}: the command or ${{...}} in the value of {name} ended with status {done.returncode}. "
            "Run it in a shell to see why, or put the value in single quotes if it is plain text."
        )
    return os.fsdecode(done.stdout.replace(b"\0", b""))
