"""Reads the arrays of an `.npz` file from any writer, with limits on the memory that it needs."""

import math
import os
import zipfile
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.lib import format as npy

from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, detect_file_type, open_input

# A file may decompress to this multiple of its size, or to the minimum limit if that is more.
MAX_COMPRESSION_RATIO = 100
MIN_SIZE_LIMIT_BYTES = 2**28


def read_arrays(path: StrPath, names: Collection[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return those of the arrays `names` that the file has, and the names of all its arrays."""
    if (file_type := detect_file_type(path)) != "a zip archive":
        raise UserError(
            f"cannot read embeddings from {path}: it is {file_type or 'not an .npz file'}. Pass a "
            "file saved as np.savez(FILE, features=…, identities=…, cameras=…)"
        )
    with open_input(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                entries = {e.filename.removesuffix(".npy"): e for e in archive.infolist()}
                selected = {name: entry for name, entry in entries.items() if name in names}
                limit = max(
                    MIN_SIZE_LIMIT_BYTES, MAX_COMPRESSION_RATIO * os.fstat(file.fileno()).st_size
                )
                if sum(entry.file_size for entry in selected.values()) > limit:
                    raise ValueError(
                        f"it decompresses to more than {limit:,} bytes, the limit for its size"
                    )
                return {n: _read_array(archive, e) for n, e in selected.items()}, list(entries)
        except Exception as error:  # zipfile, zlib and NumPy's parser raise unrelated types
            raise UserError(f"cannot read embeddings from {path}: {error!s:.300}") from None


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("its compression method is not one that NumPy uses")
    with archive.open(entry) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it contains pickled objects; save text with dtype=str")
        # NumPy allocates the size in the header before it reads any data.
        if math.prod(shape) * max(1, dtype.itemsize) != entry.file_size - file.tell():
            raise ValueError(f"{entry.filename} is corrupt: its size differs from its header")
        file.seek(0)
        return npy.read_array(file)


def get_scalar(arrays: dict[str, np.ndarray], name: str, dtype_codes: str, default: Any) -> Any:
    """Return the single value of `arrays[name]`, whose `dtype.kind` must be in `dtype_codes`."""
    value = arrays.get(name, np.array(default))
    if value.size != 1 or value.dtype.kind not in dtype_codes or _has_invalid_code_points(value):
        raise UserError(f"its array `{name}` is corrupt")
    return value.item()


def convert_to_texts(values: np.ndarray, name: str) -> np.ndarray:
    """Return the array `values`, which errors call `name`, as a flat object array of strings."""
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "surrogateescape")
    if values.dtype.kind not in "UOTfiubM" or _has_invalid_code_points(values):
        raise UserError(f"{name} must be strings or integers")
    items = values.ravel().tolist()
    return np.array(items if values.dtype.kind == "U" else list(map(str, items)), object)


def _has_invalid_code_points(values: np.ndarray) -> bool:
    if values.dtype.kind != "U":
        return False
    code_points = np.ascontiguousarray(values).view(f"{values.dtype.str[0]}u4")
    return bool(code_points.max(initial=0) > 0x10FFFF)
