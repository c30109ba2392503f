"""Reads the `comms_logger` block of a DeepSpeed config, and `configure`'s keywords, into settings."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rankwise._common import config_file
from rankwise._common.errors import InputError
from rankwise._common.words import nearest, suggest
from rankwise.logging._model.operations import CODES
from rankwise.logging._model.settings import DEFAULT_WINDOW, MAX_WINDOW, Settings

BLOCK = "comms_logger"

# What `prof_ops` can name besides a `log_name`: the operations, and functions logged under their own names.
_OPERATION_NAMES = (
    *CODES,
    *("isend", "irecv", "batch_isend_irecv", "allgather_fn", "reduce_scatter_fn", "all_gather_coalesced"),
    *("all_gather_object", "broadcast_object_list"),
)
_SPELLINGS = {name.replace("_", ""): name for name in _OPERATION_NAMES}
_SPELLINGS |= dict.fromkeys(["allgatherbase", "allgathersingle"], "all_gather_into_tensor")
_SPELLINGS |= dict.fromkeys(["reducescatterbase", "reducescattersingle"], "reduce_scatter_tensor")
_SPELLINGS |= dict.fromkeys(["allreducecoalesced", "inferenceallreduce"], "all_reduce")


def _trimmed(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return ([value] if value.strip() else []) if isinstance(value, str) else value


def _as_meant(entries: frozenset[str]) -> frozenset[str]:
    """Each entry is kept, since any text can be a `log_name`, and the names that it spells are added."""
    return entries.union(*map(_names_in, entries))


def _names_in(entry: str) -> Iterator[str]:
    for part in filter(None, (part.strip(" '\"[]") for part in re.split("[,;]", entry))):
        words = [_letters(word) for word in ([part] if _letters(part) in _SPELLINGS else part.split())]
        yield from map(_SPELLINGS.__getitem__, words) if _SPELLINGS.keys() >= set(words) else [part]


def _letters(name: str) -> str:
    """`allreduce`, from `AllReduce`, `all-reduce` or `torch.distributed.all_reduce`."""
    return re.sub(r"^(?:torch|deepspeed|rankwise|dist|comm)\b[\w.]*\.|[-_ ]", "", name.lower())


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
    prof_ops: Annotated[frozenset[_Name], BeforeValidator(_listed), AfterValidator(_as_meant)] = Field(
        Settings.prof_ops, description='a name or a list of names, such as ["all_reduce"]'
    )
    verbose: _Flag = Settings.verbose
    debug: _Flag = Settings.debug


class _Keywords(_Block):
    log_dir: Annotated[Path | None, BeforeValidator(_not_blank)] = Field(None, description="a folder's path")
    window: Annotated[int, BeforeValidator(_not_a_flag)] = Field(
        DEFAULT_WINDOW, ge=1, le=MAX_WINDOW, description=f"a number of calls from 1 to {MAX_WINDOW:,}"
    )


def updated(settings: Settings, config: config_file.Config | None, **keywords: object) -> Settings:
    """`settings` with the config's block applied, then the keywords that are not None."""
    changes: dict[str, Any] = {}
    if config is not None and (block := _block_of(config)) is not None:
        changes = dict(block)
        if settings.log_dir is not None and "enabled" not in block.model_fields_set:
            del changes["enabled"]  # a block that is silent about it does not stop the log files
        elif not block.enabled and settings.log_dir and os.environ.get("RANKWISE_LOG_DIR", "").strip():
            changes = {}  # the variable wins, and the filters of a disabled block would leave the log empty
    given = _validated(_Keywords, keywords, "configure()")
    if given.log_dir is not None:
        given.log_dir = given.log_dir.expanduser().absolute()
        changes["enabled"] = True
    changes |= {key: getattr(given, key) for key in given.model_fields_set}
    result = dataclasses.replace(settings, **changes)
    if not result.prof_all and changes.keys() & {"prof_all", "prof_ops"}:
        _warn_of_misspelt_operations(result.prof_ops)
    return result


def names(value: object, place: str) -> frozenset[str]:
    """One name or several, as `prof_ops` takes them."""
    return frozenset(_validated(_Block, {"prof_ops": value}, place).prof_ops)


def _warn_of_misspelt_operations(prof_ops: frozenset[str]) -> None:
    for name in sorted({name for entry in prof_ops for name in _names_in(entry)} - set(_OPERATION_NAMES)):
        near = nearest(_letters(name), _SPELLINGS, cutoff=0.8)
        if near and abs(len(near) - len(_letters(name))) < 2:  # a longer one is a label, like `dp_all_reduce`
            logging.getLogger("rankwise").warning(
                "rankwise: prof_ops has %r, which is not an operation, so it matches only that log_name. "
                "Did you mean %r?",
                name,
                _SPELLINGS[near],
            )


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
    place, config = config_file.load(config, BLOCK, unique=lambda key: key == BLOCK)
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
