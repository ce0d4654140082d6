"""Reading and validating input files, and computing digests."""

import hashlib
import io
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from greyreid.core.runtime.errors import UserError, translate_file_errors

StrPath = str | os.PathLike[str]

_MAX_JSON_BYTES = 2**30  # a model of 20 million images lists them in 430 MB
_LFS_SIGNATURE, _MAX_LFS_POINTER_BYTES = b"version https://git-lfs", 1024
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x93NUMPY": "a single NumPy array",
    b"MATLAB": "a MATLAB file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "a Parquet table",
    b"\x80": "a Python pickle",
}
_ZIP_TYPES_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xlsm", ".ods", ".numbers"), "a spreadsheet"),
    **dict.fromkeys((".pt", ".pth"), "a PyTorch file"),
}


@contextmanager
def open_input(path: StrPath) -> Iterator[io.BufferedReader]:
    """Open a regular file. Refuse a Git LFS pointer, and a pipe or device, which may block."""
    with translate_file_errors("read", os.fspath(path)):
        if "\0" in os.fspath(path):
            raise OSError("the name contains a NUL character")
        status = os.stat(path)
        if not stat.S_ISREG(mode := status.st_mode):
            raise OSError("it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file")
        with open(path, "rb") as file:
            is_small = status.st_size < _MAX_LFS_POINTER_BYTES
            if is_small and os.pread(file.fileno(), len(_LFS_SIGNATURE), 0) == _LFS_SIGNATURE:
                raise OSError("it is a Git LFS pointer; download its contents with `git lfs pull`")
            yield file


def read_bytes(path: StrPath, limit: int) -> bytes:
    """Return the contents of `path`. A file larger than `limit` bytes raises `UserError`."""
    with open_input(path) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(f"its size is above the limit of {limit:,} bytes")
        return file.read()


def detect_file_type(path: StrPath) -> str | None:
    """Return a description of the format of `path` for an error message, or None if unknown."""
    with open_input(path) as file:
        header = file.read(64)
    if header.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "an HTML page"
    file_type = next(
        (name for signature, name in _SIGNATURES.items() if header.startswith(signature)), None
    )
    return file_type and _ZIP_TYPES_BY_SUFFIX.get(Path(path).suffix.lower(), file_type)


def read_json(path: Path) -> dict[str, Any]:
    """Parse `path`, which must contain a JSON object."""
    contents = read_bytes(path, _MAX_JSON_BYTES)
    try:
        document = json.loads(contents)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise make_corrupt_file_error(path, "it is not a JSON object")
    return document


def read_versioned_json(path: Path, max_version: int, **required_types: type) -> dict[str, Any]:
    """Parse a JSON object whose `format` is at most `max_version`.

    Each key of `required_types` must be present, with a value of that type.
    """
    document = read_json(path)
    if isinstance(document.get("format"), int):
        check_format_version(path, document["format"], max_version)
    for key, value_type in ({"format": int} | required_types).items():
        if not isinstance(document.get(key), value_type):
            raise make_corrupt_file_error(path, f"it has no valid `{key}`")
    return document


def check_format_version(path: StrPath, version: int, max_version: int) -> None:
    """Raise `UserError` if `version`, the format of `path`, is above `max_version`."""
    if version > max_version:
        raise UserError(f"{path} has format {version}, from a newer greyreid; upgrade to read it")


def make_corrupt_file_error(path: Path, reason: str) -> UserError:
    """Return the error for a corrupt file at `path`."""
    return UserError(f"{path} is corrupt, or was not written by greyreid: {reason}")


def hash_values(values: Iterable[object]) -> str:
    """Return 32 hex digits of the SHA-256 of `values`: strings, numbers or sequences of them."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:32]


def hash_file(path: StrPath, prefix: bytes = b"") -> str:
    """Return 32 hex digits of the SHA-256 of `prefix` followed by the contents of `path`."""
    with open_input(path) as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(prefix)).hexdigest()[:32]
