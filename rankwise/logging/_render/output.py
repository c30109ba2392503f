"""Writes a page or a trace so that it appears whole or not at all."""

import os
from collections.abc import Iterable
from pathlib import Path

from rankwise._common.errors import InputError


def write_whole(path: Path, parts: Iterable[str]) -> None:
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    is_stream = path.exists() and not path.is_file()  # such as /dev/stdout, which must not be replaced
    target = path if is_stream else path.resolve()
    draft = target if is_stream else target.with_name(f".rankwise-{os.getpid()}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(parts)
        if not is_stream:
            draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if not is_stream and draft.exists():
            draft.unlink()
