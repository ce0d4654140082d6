"""Content hashes, which identify an image independently of its path.

A digest has up to three parts in hex digits, joined by dashes:

1. `x` and 20 digits for the file's bytes. Format 1 stored only these.
2. 16 digits for its pixels, which recognise a lossless copy. Formats 2 and 3 stopped here.
3. Its perceptual hash, which recognises a recompressed or resized copy. A flat image has none.
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from greyreid.core.data.loading.pillow import MAX_BYTES, open_image
from greyreid.core.data.perceptual_hash import (
    HASH_BYTES,
    compute_perceptual_hash,
    find_similar_hashes,
)
from greyreid.core.data.table import ImageTable
from greyreid.core.runtime.errors import UserError, format_item_list
from greyreid.core.runtime.files import read_bytes
from greyreid.core.runtime.workers import map_in_processes

DIGEST_PATTERN = rf"x[0-9a-f]{{20}}(-[0-9a-f]{{16}}(-[0-9a-f]{{{2 * HASH_BYTES}}})?)?"

# A digest in binary: an 8-byte key for each of the first two parts, then the perceptual hash.
# A missing part is all zeros.
_KEY_BYTES = 16
SIGNATURE = np.dtype(f"S{_KEY_BYTES + HASH_BYTES}")
_SIGNATURE_DIGITS = np.r_[1:17, 22:38, 39 : 39 + 2 * HASH_BYTES]  # their indices in a digest

FileHasher = Callable[[np.ndarray], np.ndarray]  # with the contract of `hash_files`

_HEX_VALUES = np.zeros(256, np.uint8)  # indexed by ASCII code
_HEX_VALUES[list(b"0123456789abcdef")] = range(16)


def hash_files(paths: np.ndarray) -> np.ndarray:
    """Decode each of `paths` [N] on all cores. Return [N, 2] strings: digest and read error.

    Exactly one of the two is empty in each row.
    """
    return np.array(map_in_processes(_hash_file, paths.tolist(), "checking"), object).reshape(-1, 2)


def add_content_hashes(table: ImageTable, hasher: FileHasher = hash_files) -> ImageTable:
    """Return `table` with a digest or a read error in every row.

    `hasher` is called with the paths of the rows that have neither, so no file is read twice.
    """
    results = np.stack([table.digests, table.read_errors], axis=1)
    is_pending = (results == "").all(1)
    results[is_pending] = hasher(table.paths[is_pending])
    return replace(table, digests=results[:, 0], read_errors=results[:, 1])


def format_read_errors(table: ImageTable) -> str | None:
    """Return one message that lists all read errors of `table`, or None if it has none."""
    errors = list(filter(None, table.read_errors))
    heading = f"{len(errors):,} of the files cannot be used; replace or remove them:"
    return format_item_list(heading, errors, max_items=None) if errors else None


def require_readable(table: ImageTable) -> None:
    """Raise `UserError` if the hashed `table` has a read error."""
    if message := format_read_errors(table):
        raise UserError(message)


def compute_byte_digest(contents: bytes) -> str:
    """Return the first part of the digest of a file with `contents`."""
    # The letter keeps spreadsheets from parsing a digest as a number.
    return "x" + hashlib.sha256(contents).hexdigest()[:20]


def get_byte_digests(digests: np.ndarray) -> np.ndarray:
    """Return the first part of each of `digests` [N], which no decoder version affects."""
    return np.array([digest[:21] for digest in digests], object)


def encode_signatures(digests: np.ndarray) -> np.ndarray:
    """Return `digests` as an array of `SIGNATURE`."""
    return _decode_hex(digests, _SIGNATURE_DIGITS).view(SIGNATURE).ravel()


def drop_perceptual_hashes(signatures: np.ndarray) -> np.ndarray:
    """Return `signatures` that match only lossless copies."""
    return signatures.astype(f"S{_KEY_BYTES}").astype(SIGNATURE)


def find_copies(signatures: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return for each signature the index of the same image in `references`, or -1.

    A reference with the same bytes or pixels is preferred to one with a similar perceptual hash.
    """
    matches = np.full(len(signatures), -1)
    if not len(references):
        return matches
    keys, hashes = _unpack_signatures(signatures)
    reference_keys, reference_hashes = _unpack_signatures(references)
    # Any key is compared with any other, since formats 2 and 3 did not store which part it was.
    sorted_keys, key_indices = np.unique(reference_keys, return_index=True)
    for column in keys.T:
        indices = sorted_keys.searchsorted(column).clip(max=len(sorted_keys) - 1)
        is_match = (matches < 0) & (column > 0) & (sorted_keys[indices] == column)
        matches[is_match] = key_indices[indices[is_match]] // 2
    matches[matches < 0] = find_similar_hashes(hashes[matches < 0], reference_hashes)
    return matches


def encode_image_contents(*tables: ImageTable) -> list[np.ndarray]:
    """Return int codes [N] for each of `tables`, such that lossless copies have equal codes."""
    ends = np.cumsum([len(table) for table in tables])
    codes = ends[-1] + np.arange(ends[-1])  # a row with no digest keeps a unique code
    if any(any(table.digests) for table in tables):
        digests = np.concatenate([table.digests for table in tables])
        keys = _decode_hex(digests, _SIGNATURE_DIGITS[: 2 * _KEY_BYTES]).view("<u8")
        has_digest = keys[:, 0] > 0
        # Compare pixel hashes if every row has one, and otherwise byte hashes.
        key_column = 1 if keys[has_digest, 1].all() else 0
        codes[has_digest] = np.unique(keys[has_digest, key_column], return_inverse=True)[1]
    return np.split(codes, ends[:-1])


def _decode_hex(digests: np.ndarray, digit_indices: np.ndarray) -> np.ndarray:
    """Return uint8 [N, B]: the hex digits at `digit_indices` of each of `digests`, decoded."""
    length = digit_indices[-1] + 1
    # Padding is NUL, which `_HEX_VALUES` takes as 0.
    characters = digests.astype(f"S{length}").view(np.uint8).reshape(-1, length)
    digits = _HEX_VALUES[characters[:, digit_indices]]
    return np.ascontiguousarray(digits[:, ::2] << 4 | digits[:, 1::2])


def _unpack_signatures(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys, as uint64 [N, 2], and the perceptual hashes, as uint8 [N, HASH_BYTES]."""
    rows = signatures.view(np.uint8).reshape(-1, SIGNATURE.itemsize)
    return np.ascontiguousarray(rows[:, :_KEY_BYTES]).view("<u8"), rows[:, _KEY_BYTES:]


def _hash_file(path: str) -> tuple[str, str]:
    """Return the digest of the image at `path` and "", or else "" and the read error."""
    try:
        contents = read_bytes(path, MAX_BYTES)
        image = open_image(path, io.BytesIO(contents))
    except UserError as error:
        return "", str(error)
    parts = [compute_byte_digest(contents), hashlib.sha256(image.tobytes()).hexdigest()[:16]]
    if perceptual_hash := compute_perceptual_hash(image):
        parts.append(perceptual_hash.hex())
    return "-".join(parts), ""
