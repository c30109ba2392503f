"""Replacing folders atomically: however the process ends, each is either wholly old or wholly new."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise.analyzer._storage.format import sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ABANDONED_SECONDS = 24 * 3600


def check_writable(folder: Path) -> None:
    """Check that `replacing` will be able to replace the folder, before hours are spent on the map."""
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a metric's folder must go there. Move it, or the output.")
    if os.path.ismount(folder):
        raise InputError(f"{folder} is a mount point, so it cannot be replaced. Make it the save_path.")
    parent = next(path for path in folder.parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"{parent} is not a folder that can be written to. Choose another save_path.")


@contextlib.contextmanager
def replacing(folders: Sequence[Path], outdated: Callable[[Path], bool]) -> Iterator[list[Path]]:
    """Yield an empty staging folder for each folder, and swap them in if the block succeeds.

    A folder's other entries are kept, unless they are `outdated`.
    """
    targets = [folder.resolve() for folder in folders]
    staged = [_staging(target) for target in targets]
    with contextlib.ExitStack() as stack:
        for parent in sorted({target.parent for target in targets}):
            parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(parent))
        for target, staging in zip(targets, staged, strict=True):
            _clean_up(target)
            stack.callback(_clean_up, target)
            staging.mkdir()
            if target.exists():
                with contextlib.suppress(OSError):  # some file systems have no modes
                    shutil.copymode(target, staging)
        yield staged
        for folder, staging in zip(folders, staged, strict=True):
            _carry_over(folder, staging, outdated)
            sync(staging)
        with contextlib.ExitStack() as undo:
            for target, staging in zip(targets, staged, strict=True):
                _swap(staging, target)
                undo.callback(_swap, staging, target)
            for parent in {target.parent for target in targets}:
                sync(parent)
            undo.pop_all()


def _hidden_sibling(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.rankwise-{suffix}")


def _staging(target: Path) -> Path:
    """Each host has its own, since the lock on a folder does not reach other hosts on NFS."""
    return _hidden_sibling(target, f"new-{zlib.crc32(os.fsencode(socket.gethostname())):08x}")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make two runs on one host take turns. The lock ends with the process, and leaves no file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _clean_up(target: Path) -> None:
    """Remove what this run, or one that was killed, left behind. An interrupted swap is rolled back."""
    aside = _hidden_sibling(target, "old")
    if aside.exists() and not target.exists():
        aside.rename(target)
    for leftover in (aside, _staging(target)):
        shutil.rmtree(leftover, ignore_errors=True)
    for foreign in target.parent.glob(glob.escape(_hidden_sibling(target, "new").name) + "*"):
        with contextlib.suppress(OSError):  # its run may have just ended
            if time.time() - foreign.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(foreign)


def _carry_over(folder: Path, staging: Path, outdated: Callable[[Path], bool]) -> None:
    for entry in folder.iterdir() if folder.exists() else ():
        copy = staging / entry.name
        if outdated(entry) or copy.exists():
            continue
        if entry.is_symlink():
            copy.symlink_to(entry.readlink())
        elif entry.is_dir():
            shutil.copytree(entry, copy, symlinks=True, copy_function=_link)
        else:
            _link(str(entry), str(copy))


def _link(source: str, copy: str) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)


def _swap(staging: Path, target: Path) -> None:
    """Swap the two folders, either of which may be absent. A second call undoes the first."""
    if not target.exists():
        staging.rename(target)
    elif not staging.exists():
        target.rename(staging)
    elif not _exchange(staging, target):
        aside = _hidden_sibling(target, "old")
        target.rename(aside)
        staging.rename(target)
        aside.rename(staging)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False where the system or the file system cannot, as with NFS."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        return False
    raise OSError(code, os.strerror(code), str(second))
