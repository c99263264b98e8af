"""Makes a file or a folder appear whole or not at all.

To make out/model, it writes out/.lowbit-partial-xyz/new, syncs that to the disk, and renames it.
The hidden folder is locked meanwhile. If the process is killed its lock goes, and so the next
conversion into out/ knows that it may remove the folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from lowbit.checkpoints._errors import CheckpointError, size_text

_PARTIAL = ".lowbit-partial-"


def check_destination(dest: Path, sources: Iterable[Path], is_file: bool, force: bool) -> Path:
    """Where `dest` really is, if it may be written. A link to a file is replaced, not followed."""
    place = Path(os.path.realpath(dest.parent), dest.name)
    place = Path(os.path.realpath(dest)) if os.path.isdir(dest) else place
    if not os.path.lexists(place):
        return place
    if os.path.exists(place):
        reached = {Path(os.path.realpath(each)) for path in sources for each in (path, path.parent)}
        holders = {holder for path in reached for holder in (path, *path.parents)}
        if any(os.path.samefile(place, holder) for holder in holders):
            raise CheckpointError(f"{dest} is the source or holds it: choose another destination")
        if not (place.is_file() if is_file else place.is_dir()):
            folder = "a folder (one file's name ends in .safetensors)"
            kind = "a regular file" if is_file else folder
            raise CheckpointError(f"{dest} exists and is not {kind}: choose another destination")
        if os.path.ismount(place) or place in (Path.cwd(), *Path.cwd().parents):
            raise CheckpointError(
                f"{dest} is a mount point or holds the working directory, and so can't be replaced "
                "whole: name a new folder inside it"
            )
    if not force and _is_taken(place):
        raise CheckpointError(f"{dest} exists: pass --force (force=True) to replace it")
    return place


def _is_taken(path: Path) -> bool:
    """Whether anything but an empty folder is there."""
    return os.path.lexists(path) and not (path.is_dir() and not os.listdir(path))


@contextlib.contextmanager
def staged(dest: Path, nbytes: int, force: bool) -> Iterator[Path]:
    """Gives a hidden path to write to, beside `dest`, and on success renames it to `dest`."""
    try:
        with _parents_of(dest), contextlib.ExitStack() as stack:
            _sweep(dest.parent)
            if nbytes > (free := shutil.disk_usage(dest.parent).free):
                raise CheckpointError(
                    f"{dest} needs {size_text(nbytes)}, and its disk has {size_text(free)} free"
                )
            folder = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=dest.parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            descriptor = stack.enter_context(_opened(folder))
            with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept either.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield folder / "new"
            for path in folder.rglob("*"):
                _sync(path)
            with _with_access_of(dest, folder / "new"):
                _publish(folder / "new", dest, force)
            _sync(dest.parent)
    except OSError as error:
        raise CheckpointError(f"{dest} can't be written: {error.strerror or error}") from error


@contextlib.contextmanager
def _parents_of(dest: Path) -> Iterator[None]:
    """Makes the folders that lead to it, and after a failure removes those that are still empty."""
    new = [parent for parent in dest.parents if not os.path.lexists(parent)]
    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for parent in new:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


@contextlib.contextmanager
def _with_access_of(dest: Path, new: Path) -> Iterator[None]:
    """Gives `new` the group and the mode of what it replaces, before anyone else can reach it."""
    if not os.path.exists(dest):
        yield
        return
    old = os.stat(dest)
    with contextlib.suppress(PermissionError):  # Only a member may give it that group.
        os.chown(new, -1, old.st_gid)
    mode = stat.S_IMODE(old.st_mode)
    os.chmod(new, mode | stat.S_IWUSR)  # A folder must be writable to be moved.
    yield
    os.chmod(dest, mode)


def _sweep(parent: Path) -> None:
    """Removes what killed processes left. An empty folder may be one that is not locked yet."""
    for folder in parent.glob(f"{_PARTIAL}*"):
        with contextlib.suppress(OSError):
            if os.listdir(folder) == ["new"]:
                with _opened(folder) as descriptor:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some can't sync a folder.
                raise


def _publish(new: Path, dest: Path, force: bool) -> None:
    was_taken = _is_taken(dest)
    if not was_taken and _rename_in_one_step(new, dest, exchange=False):
        return
    if not _is_taken(dest):
        os.rename(new, dest)
    elif not (force and was_taken):
        raise FileExistsError(errno.EEXIST, "something else has created it meanwhile")
    elif new.is_file():
        os.replace(new, dest)
    elif not _rename_in_one_step(new, dest, exchange=True):
        # A kill between the two renames leaves the old folder under a name that is never swept.
        old = Path(tempfile.mkdtemp(prefix=f"{dest.name[:100]}.old-", dir=dest.parent))
        try:
            os.rename(dest, old / "old")
            os.rename(new, dest)
        finally:
            if not os.path.lexists(dest):
                os.rename(old / "old", dest)
            shutil.rmtree(old)


def _rename_in_one_step(new: Path, dest: Path, exchange: bool) -> bool:
    """Swaps the two, or else renames without replacing, in one step. False if that didn't work."""
    libc, paths = ctypes.CDLL(None), (os.fsencode(new), os.fsencode(dest))
    if sys.platform == "darwin":
        return bool(libc.renamex_np(*paths, 2 if exchange else 4) == 0)
    here = -100  # AT_FDCWD
    return hasattr(libc, "renameat2") and (
        libc.renameat2(here, paths[0], here, paths[1], 2 if exchange else 1) == 0
    )
