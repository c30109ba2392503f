"""Reads a DeepSpeed config in any form that DeepSpeed takes: a dict, a JSON or Hjson file, or base64."""

import base64
import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import hjson
import webencodings

from rankwise._common.errors import InputError

MAX_FILE_BYTES = 16 * 2**20

Config = Mapping[str, Any] | str | bytes | os.PathLike[str]

_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]+=*\s*")


def load(config: object, block_name: str, unique: Callable[[str], bool]) -> tuple[str, object]:
    """The config's name in messages, and its contents, in which the caller expects a block of that name.

    A file must not give two different values to a key for which `unique` is true.
    """
    if not isinstance(config, str | bytes | os.PathLike):
        return "the config", config
    place, data = _read(os.fsdecode(config))
    return place, _parse(data, place, block_name, unique)


def _read(source: str) -> tuple[str, bytes]:
    """The config's name in messages, and its bytes. As in DeepSpeed, `source` is a path or else base64."""
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return source, file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
    if _BASE64.fullmatch(source):
        with contextlib.suppress(ValueError):
            data = base64.urlsafe_b64decode(f"{source}==")
            if re.match(rb'\s*{\s*["\w#/}]', data) or ":" in data.decode():  # a path decodes to noise
                return "the base64 config", data
    # What is not a path may be a whole config, with its secrets.
    is_path = len(source) < 40 or re.fullmatch(r"[^{\n]*\.\w+|[/~.][^{\n]*", source)
    raise InputError(
        f"Cannot read the config file {source if is_path else f'{source[:20]}...'}: {reason}. "
        "Pass a JSON file's path, its contents in base64, or a dict."
    )


def _parse(data: bytes, place: str, block_name: str, unique: Callable[[str], bool]) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        block: dict[str, object] = {}
        for key, value in pairs:
            if unique(key) and block.get(key, value) != value:
                kind = "blocks" if isinstance(value, dict) else "values"
                raise InputError(f"{place} has two different {key!r} {kind}; remove one.")
            block[key] = value
        return block

    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{place} is larger than {MAX_FILE_BYTES // 2**20} MB, so it is not a config file.")
    text, _ = webencodings.decode(data, "utf-8")
    if not text.strip():
        raise InputError(f"{place} is empty; expected JSON with a {block_name!r} block.")
    try:
        return hjson.loads(text, object_pairs_hook=without_repeats)
    except hjson.HjsonDecodeError as error:
        raise InputError(
            f"{place}, line {error.lineno}, column {error.colno}: not valid JSON or Hjson ({error.msg}). "
            "Check the quotes and brackets up to there: a value without quotes runs to the end of its line."
        ) from None
    except InputError:
        raise
    except IndexError:
        raise InputError(f"{place} ends inside a /* comment or a ''' string: close it.") from None
    except (RecursionError, OverflowError, ValueError):
        raise InputError(f"{place} is nested too deeply or holds too large a number to be read.") from None
