"""Replacing folders so that each is seen either as it was or complete, whatever ends the process."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rankwise._errors import InputError
from rankwise.analyzer._storage.writer import sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_writable(folder: Path) -> None:
    """Refuse now, and not after hours of mapping, a folder that `replacing` could not replace."""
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
    """Give an empty draft for each folder, and put the drafts in their places if the block succeeds.

    Whatever else a folder holds is kept, apart from the entries that are `outdated`.
    """
    targets = [folder.resolve() for folder in folders]
    drafts = [_beside(target, "new") for target in targets]
    with contextlib.ExitStack() as stack:
        for parent in sorted({target.parent for target in targets}):
            parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(parent))
        for target, draft in zip(targets, drafts, strict=True):
            _tidy(target)
            stack.callback(_tidy, target)
            draft.mkdir()
            if target.exists():
                with contextlib.suppress(OSError):  # some file systems have no modes
                    shutil.copymode(target, draft)
        yield drafts
        for folder, draft in zip(folders, drafts, strict=True):
            _carry_over(folder, draft, outdated)
            sync(draft)
        with contextlib.ExitStack() as undo:
            for target, draft in zip(targets, drafts, strict=True):
                _swap(draft, target)
                undo.callback(_swap, draft, target)
            for parent in {target.parent for target in targets}:
                sync(parent)
            undo.pop_all()


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.rankwise-{suffix}")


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


def _tidy(target: Path) -> None:
    """Clear up after this run, or after one that was killed."""
    aside = _beside(target, "old")
    if aside.exists() and not target.exists():
        aside.rename(target)
    for leftover in (aside, _beside(target, "new")):
        shutil.rmtree(leftover, ignore_errors=True)


def _carry_over(folder: Path, draft: Path, outdated: Callable[[Path], bool]) -> None:
    for entry in folder.iterdir() if folder.exists() else ():
        copy = draft / entry.name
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


def _swap(draft: Path, target: Path) -> None:
    """Make the two change places, where either may be absent. A second call undoes the first."""
    if not target.exists():
        draft.rename(target)
    elif not draft.exists():
        target.rename(draft)
    elif not _exchange(draft, target):
        aside = _beside(target, "old")
        target.rename(aside)
        draft.rename(target)
        aside.rename(draft)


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
