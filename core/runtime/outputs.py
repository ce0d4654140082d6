"""Atomic writes: a target is validated before the work, locked, and renamed into place."""

import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath, read_json

# Marks a run or sweep directory, so that the data readers skip it.
OUTPUT_MARKER_FILE = ".greyreid"

# File systems and file managers create these in an otherwise empty directory.
_SYSTEM_ENTRIES = {
    *("lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir", "#recycle"),
    *("Thumbs.db", "desktop.ini"),
}
_DIRECTORY_ANCHOR = ".contents"  # names the lock and the temporary inside an existing directory
_MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class OutputType:
    """A type of output file, which may overwrite only an existing file of the same type.

    Attributes:
        name: The type as error messages call it, such as "an HTML page".
        recognises: Returns whether greyreid wrote the existing file at a path.
    """

    name: str
    is_same_type: Callable[[Path], bool]

    def validate_target(self, target: StrPath) -> None:
        """Raise `UserError` if `target` cannot be written. Call it before any expensive work."""
        with translate_file_errors("write", target), suppress(FileNotFoundError):
            status = os.stat(target)
            is_file = stat.S_ISREG(status.st_mode)
            if not is_file or (status.st_size and not self.is_same_type(Path(target))):
                raise UserError(
                    f"{target} exists, and is not {self.name} that greyreid wrote; "
                    "choose another path, or delete it first"
                )
            if not os.access(target, os.W_OK):
                raise UserError(f"{target} is read-only; choose another path")
            if _is_mount_point(target):
                raise UserError(
                    f"{target} is a mounted file, which cannot be replaced; mount its directory"
                )
        require_writable(_resolve_path(target).parent, target)

    @contextmanager
    def write_atomically(self, target: StrPath) -> Iterator[Path]:
        """Validate `target`, and yield a temporary path that replaces it on success."""
        with lock_target(target):
            self.validate_target(target)
            with write_atomically(target) as temporary:
                yield temporary


def require_writable(directory: Path, target: StrPath) -> None:
    """Check that files can be created in `directory`, which need not exist yet.

    Errors name `target`, the path that the user passed.
    """
    with translate_file_errors("write", target):
        for ancestor in (real_path := _resolve_path(directory), *real_path.parents):
            with suppress(FileNotFoundError):
                ancestor.stat()
                tempfile.TemporaryFile(dir=ancestor).close()
                return


def require_empty_directory(
    directory: Path, is_allowed: Callable[[Path], bool] = lambda path: False
) -> None:
    """Check that `directory` is writable, and that each entry is hidden, system or `is_allowed`."""
    require_writable(directory, directory)
    ignored_names = _SYSTEM_ENTRIES | {path.name for path in _list_uncommitted_entries(directory)}
    for path in sorted(directory.glob("[!.]*")):
        if path.name not in ignored_names and not is_allowed(path):
            raise UserError(
                f"{directory} is not empty: it contains other files, such as {path.name}; "
                "choose a new directory"
            )


@contextmanager
def write_atomically(target: StrPath) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success.

    A replaced file keeps its mode and owner. An existing directory may be a mount point or hold
    hidden files, so it stays, and the temporary directory's entries are moved into it.
    """
    with lock_target(target) as path, translate_file_errors("write", target):
        anchor = path / _DIRECTORY_ANCHOR if path.is_dir() else path
        _roll_back(path, anchor)  # the lock is held, so any earlier writer is dead
        scratch_directory = anchor.with_name(f".partial-{os.getpid()}-{_truncate_name(anchor)}")
        scratch_directory.mkdir(0o700)
        try:
            yield (temporary := scratch_directory / anchor.name)
            _set_modes_and_sync(temporary, anchor)
            if path.is_dir() and temporary.is_dir():
                _move_entries(temporary, path)
            else:
                temporary.replace(path)
            _sync_to_disk(anchor.parent)
        finally:
            _roll_back(path, anchor)


@contextmanager
def lock_target(target: StrPath) -> Iterator[Path]:
    """Lock `target` against other threads and processes, and yield its real path.

    An existing directory is locked from inside too, which suffices where its parent is read-only.
    """
    path = _resolve_path(target)
    with ExitStack() as locks:
        if not path.is_dir() or os.access(path.parent, os.W_OK):
            locks.enter_context(acquire_lock(path.parent / f".{_truncate_name(path)}.lock"))
        if path.is_dir():
            locks.enter_context(acquire_lock(path / f"{_DIRECTORY_ANCHOR}.lock"))
        yield path


@contextmanager
def acquire_lock(path: Path, *, busy_message: str | None = None) -> Iterator[None]:
    """Hold a reentrant lock on the file `path`. The system releases it if the process dies.

    Block until it is free or, if `busy_message` is set, raise `UserError` with that message.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        with translate_file_errors("write in", path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(_resolve_path(path.parent) / path.name, is_singleton=True)
            try:
                stack.enter_context(lock.acquire(blocking=not busy_message))
            except Timeout:
                raise UserError(str(busy_message)) from None
        try:
            yield
        finally:
            if lock.lock_counter == 1:  # A waiting process creates the file again.
                with suppress(OSError):
                    path.unlink()


def remove_partial_outputs(directory: Path) -> None:
    """Remove the temporary files of killed writers. The caller must be the only writer."""
    with translate_file_errors("write in", directory):
        for path in directory.glob(".partial-*"):
            _remove_path(path)


def write_text(target: StrPath, text: str, output_type: OutputType | None = None) -> None:
    """Write `text` to `target` atomically as UTF-8, after validating it for `output_type`."""
    open_target = output_type.write_atomically if output_type else write_atomically
    with open_target(target) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(target: StrPath, value: Any) -> None:
    """Write `value` to `target` atomically as JSON."""
    write_text(target, json.dumps(value, indent=2) + "\n")


def _resolve_path(path: StrPath) -> Path:
    return Path(os.path.realpath(path))


def _is_mount_point(path: StrPath) -> bool:
    """Read the mount table: `os.path.ismount` misses a bind mount within one file system."""
    from psutil import disk_partitions

    return str(_resolve_path(path)) in {mount.mountpoint for mount in disk_partitions(all=True)}


def _move_entries(source: Path, directory: Path) -> None:
    """Move all entries of `source` into `directory`. A manifest allows a rollback after a crash."""
    require_empty_directory(directory)
    names = sorted(os.listdir(source))
    write_json(source.with_name(_MANIFEST_FILE), {"entries": names})
    for name in names:
        (source / name).replace(directory / name)


def _list_uncommitted_entries(directory: Path) -> list[Path]:
    """Return the entries that an interrupted `_move_entries` left in `directory`."""
    return [
        entry
        for manifest in directory.glob(f".partial-*-{_DIRECTORY_ANCHOR}/{_MANIFEST_FILE}")
        if any(manifest.with_name(_DIRECTORY_ANCHOR).glob("*"))
        for entry in directory.iterdir()
        if entry.name in read_json(manifest)["entries"]
    ]


def _roll_back(path: Path, anchor: Path) -> None:
    """Remove the uncommitted entries in `path`, and the scratch directories beside `anchor`."""
    for entry in _list_uncommitted_entries(path):
        _remove_path(entry)
    for scratch_directory in anchor.parent.glob(".partial-*"):
        if re.fullmatch(
            rf"\.partial-\d+-{re.escape(_truncate_name(anchor))}", scratch_directory.name
        ):
            _remove_path(scratch_directory)


def _truncate_name(path: Path) -> str:
    """Truncate the name of `path`, so that it fits in 255 bytes with a prefix."""
    return os.fsdecode(os.fsencode(path.name)[:200])


def _set_modes_and_sync(temporary: Path, target: Path) -> None:
    """Set the modes and owner of the files under `temporary`, and flush them to disk."""
    # Some libraries create files with mode 0600. The probe reads the umask without setting it.
    (probe := temporary.with_name(".mode")).touch()
    default_mode = stat.S_IMODE(probe.stat().st_mode)
    for path in [*temporary.rglob("*"), temporary]:
        _sync_to_disk(path)
        if path.is_file():
            with suppress(PermissionError):  # The file system may not support modes.
                path.chmod(default_mode)
    if target.exists():
        with suppress(PermissionError):  # Only root can change the owner.
            os.chown(temporary, -1, target.stat().st_gid)
            os.chown(temporary, target.stat().st_uid, -1)
        with suppress(PermissionError):
            shutil.copymode(target, temporary)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
