"""Reads the `comms_logger` block of a DeepSpeed config, and `configure`'s keywords, into settings."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import webencodings
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rankwise._errors import InputError
from rankwise._words import nearest, suggest
from rankwise.logging._model.settings import DEFAULT_WINDOW, MAX_WINDOW, Settings

BLOCK = "comms_logger"
MAX_FILE_BYTES = 16 * 2**20

Config = Mapping[str, Any] | str | os.PathLike[str]


def _trimmed(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return ([value] if value.strip() else []) if isinstance(value, str) else value


def _not_a_flag(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


def _not_blank(value: object) -> object:
    return [] if isinstance(value, str) and (not value.strip() or "\0" in value) else value


_Flag = Annotated[bool, BeforeValidator(_trimmed), Field(description="true or false")]
_Name = Annotated[str, BeforeValidator(_trimmed)]


class _Block(BaseModel):
    model_config = ConfigDict(extra="forbid")

    enabled: _Flag = Settings.enabled
    prof_all: _Flag = Settings.prof_all
    prof_ops: Annotated[frozenset[_Name], BeforeValidator(_listed)] = Field(
        Settings.prof_ops, description='a name or a list of names, such as ["all_reduce"]'
    )
    verbose: _Flag = Settings.verbose
    debug: _Flag = Settings.debug


class _Keywords(_Block):
    log_dir: Annotated[Path | None, BeforeValidator(_not_blank)] = Field(None, description="a folder's path")
    window: Annotated[int, BeforeValidator(_not_a_flag)] = Field(
        DEFAULT_WINDOW, ge=1, le=MAX_WINDOW, description=f"a number of calls from 1 to {MAX_WINDOW:,}"
    )


def updated(settings: Settings, config: Config | None, **keywords: object) -> Settings:
    """`settings` with the config's block applied, then the keywords that are not None."""
    changes: dict[str, Any] = {}
    if config is not None and (block := _block_of(config)) is not None:
        changes = dict(block)
        if settings.log_dir is not None and "enabled" not in block.model_fields_set:
            del changes["enabled"]  # a block that is silent about it does not stop the log files
    given = _validated(_Keywords, keywords, "configure()")
    if given.log_dir is not None:
        given.log_dir = given.log_dir.expanduser().absolute()
        changes["enabled"] = True
    changes |= {key: getattr(given, key) for key in given.model_fields_set}
    return dataclasses.replace(settings, **changes)


def names(value: object, place: str) -> frozenset[str]:
    """One name or several, as `prof_ops` takes them."""
    return frozenset(_validated(_Block, {"prof_ops": value}, place).prof_ops)


def _validated(model: type[BaseModel], values: Mapping[Any, object], place: str) -> Any:
    known = model.model_fields
    for key in values:
        if key not in known:
            raise InputError(f"{place}: {key!r} is not a setting. {suggest(str(key), known)}")
    try:
        return model.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise InputError(
            f"{place}: {key} is {values[key]!r:.80}; expected {known[key].description}."
        ) from None


def _block_of(config: object) -> _Block | None:
    place = "the config"
    if isinstance(config, str | os.PathLike):
        place = os.fspath(config)
        config = _read(Path(config).expanduser())
    if not isinstance(config, Mapping):
        raise InputError(
            f"{place} is {config!r:.80}; expected a dict, or a JSON file, with a {BLOCK!r} block. "
            "To switch logging on, call configure(enabled=True)."
        )
    block = config.get(BLOCK)
    if block is None:
        _warn_of_near_miss(config, place)
        return None
    if not isinstance(block, Mapping):
        raise InputError(f'{place}: {BLOCK} is {block!r:.80}; expected a block such as {{"enabled": true}}.')
    validated: _Block = _validated(_Block, block, f"{place}, in {BLOCK}")
    return validated


def _warn_of_near_miss(config: Mapping[Any, object], place: str) -> None:
    keys = {str(key).lower(): key for key in config if key != BLOCK}
    log = logging.getLogger("rankwise")
    if near := nearest(BLOCK, keys, cutoff=0.75):
        log.warning(
            "rankwise: %s has a block %r, which is ignored. Did you mean %r?", place, keys[near], BLOCK
        )
    elif keys and keys.keys() <= _Block.model_fields.keys():
        log.warning("rankwise: %s is ignored, because its settings are not inside a %r block.", place, BLOCK)


def _read(path: Path) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        block: dict[str, object] = {}
        for key, value in pairs:
            if key == BLOCK and block.get(key, value) != value:
                raise InputError(f"{path} has two different {BLOCK!r} blocks; remove one.")
            block[key] = value
        return block

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read the config file {path}: {reason}. Pass a JSON file's path, or a dict."
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MB, so it is not a config file.")
    try:
        return json.loads(webencodings.decode(data, "utf-8")[0], object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "JSON needs straight double quotes, and allows no comments or trailing commas."
        ) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} is nested too deeply or holds too long a number to be a config file."
        ) from None
