"""The images that a model was fitted on, so that none of their identities is scored as unseen."""

import hashlib
import os
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from greyreid.core.data.hashes import (
    SIGNATURE,
    drop_perceptual_hashes,
    encode_signatures,
    find_copies,
)
from greyreid.core.data.table import JUNK, ImageTable
from greyreid.core.runtime.files import (
    check_format_version,
    hash_values,
    make_corrupt_file_error,
    read_json,
)
from greyreid.core.runtime.outputs import write_json

PROVENANCE_FILE = "provenance.json"  # in a run directory
GENERATOR_FILE = "generator-provenance.json"  # in a directory of generated images

FORMAT = 2  # format 1 has no `format` and no `adaptation`, and lists 8-byte keys, not signatures
_IMAGE_SET_KEYS = ("learnt", "validation", "adaptation")  # in JSON, in the order of the fields


def _make_empty_set() -> np.ndarray:
    return np.empty(0, SIGNATURE)


@dataclass(frozen=True)
class Provenance:
    """Hashes of the images that a model was trained, validated or adapted on, without paths.

    Attributes:
        training: The images that the network's weights were trained on.
        validation: The images that were held out for model selection.
        adaptation: The images that `adapt` fitted its projection on.
        is_complete: False if this model, or one that it derives from, has no record.
        held_out_names: For each format-1 model whose run directory is missing, the `hash_name` of
            each held-out identity. Such a model stores nothing else about its data.
    """

    training: np.ndarray = field(default_factory=_make_empty_set)
    validation: np.ndarray = field(default_factory=_make_empty_set)
    adaptation: np.ndarray = field(default_factory=_make_empty_set)
    is_complete: bool = True
    held_out_names: tuple[frozenset[str], ...] = ()

    @classmethod
    def from_tables(cls, train: ImageTable, validation: ImageTable | None = None) -> Self:
        """Return the provenance of the tables `train` and `validation`, which need digests."""
        return cls(
            _collect_signatures(train), _collect_signatures(validation or ImageTable.from_columns())
        )

    @classmethod
    def union(cls, parts: Iterable["Provenance"]) -> Self:
        """Return the union of each image set of `parts`. It is complete only if all parts are."""
        parts = [cls(), *parts]
        training, validation, adaptation = (
            np.unique(np.concatenate(image_sets))
            for image_sets in zip(*(part._get_image_sets() for part in parts), strict=True)
        )
        return cls(
            training,
            validation,
            adaptation,
            is_complete=all(part.is_complete for part in parts),
            held_out_names=tuple(names for part in parts for names in part.held_out_names),
        )

    @classmethod
    def from_json(cls, record: Any, path: Path) -> Self:
        """Invert `to_json` for any format. Raises `UserError`, naming `path`, if it is corrupt."""
        try:
            version = record["format"] if "format" in record else 1
            keys = _IMAGE_SET_KEYS if version > 1 else _IMAGE_SET_KEYS[:2]
            values = [record[key] for key in ("is_complete", *keys)]
            if version <= FORMAT and hash_values(values) == record["digest"]:
                image_sets: list[Any] = [_decode_signatures(record[key], version) for key in keys]
                return replace(cls(*image_sets), is_complete=record["is_complete"])
        except (KeyError, TypeError, ValueError):
            pass
        else:
            check_format_version(path, version, FORMAT)
        raise make_corrupt_file_error(
            path, "its record of the training images does not match its digest"
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the JSON file `path`."""
        return cls.from_json(read_json(path), path)

    @classmethod
    def from_generated_directory(cls, directory: Path) -> Self:
        """Return the provenance of the generator of `directory`'s images; empty for real ones."""
        path = directory / GENERATOR_FILE
        return cls.load(path) if os.path.isfile(path) else cls()

    def to_json(self) -> dict[str, Any]:
        """Return the stored form: each image set in base64, with a digest of all values."""
        record: dict[str, Any] = {"is_complete": self.is_complete}
        for key, signatures in zip(_IMAGE_SET_KEYS, self._get_image_sets(), strict=True):
            record[key] = b64encode(signatures.tobytes()).decode()
        return {"format": FORMAT, "digest": hash_values(record.values())} | record

    def save(self, path: Path) -> None:
        """Write the JSON file `path` atomically."""
        write_json(path, self.to_json())

    def replace_adaptation(self, adaptation: "Provenance") -> Self:
        """Return the provenance of this network under a projection fitted to `adaptation`."""
        return replace(self, adaptation=adaptation.training)

    def drop_adaptation(self) -> Self:
        """Return the provenance of the network without its projection."""
        return replace(self, adaptation=_make_empty_set())

    def merge_adaptation(self) -> Self:
        """Return the provenance of a model from which the projection cannot be removed."""
        return replace(self.drop_adaptation(), training=self._get_fitted_images())

    def drop_perceptual_hashes(self) -> Self:
        """Return a provenance that recognises only lossless copies of the training images."""
        return replace(self, training=drop_perceptual_hashes(self.training))

    def get_inheritable(self) -> Self:
        """Return what a derived model inherits: all fitted images, and no validation set."""
        return replace(self.merge_adaptation(), validation=_make_empty_set())

    def get_seen_mask(self, table: ImageTable) -> np.ndarray:
        """Return bool [N]: the rows of `table` that are, copy or derive from a fitted image."""
        return _match_rows(table, self._get_fitted_images())

    def find_seen_identities(self, table: ImageTable) -> set[str]:
        """Return the identities of `table` with a fitted image, which must not count as unseen."""
        seen = set(table.identities[self.get_seen_mask(table)])
        for name_hashes in self.held_out_names:
            identities = set(table.identities)
            held_out = {identity for identity in identities if hash_name(identity) in name_hashes}
            if 2 * len(held_out) > len(name_hashes):  # otherwise `table` is another dataset
                seen |= identities - held_out
        return seen - {"", JUNK}

    def find_validation_identities(self, table: ImageTable) -> set[str]:
        """Return the identities of `table` that have an image in the validation set."""
        return set(table.identities[_match_rows(table, self.validation)])

    def _get_image_sets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.training, self.validation, self.adaptation

    def _get_fitted_images(self) -> np.ndarray:
        return np.concatenate([self.training, self.adaptation])


def hash_name(name: str) -> str:
    """Return a 16-digit hash of `name` that is the same in every process and version."""
    return hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).hexdigest()


def format_identities(identities: Collection[str]) -> str:
    """Return the count and the first of `identities`, as in `12 identities (Ana, Ben, Cy, …)`."""
    count = "1 identity" if len(identities) == 1 else f"{len(identities):,} identities"
    examples = sorted(identities)[:3]
    if len(identities) > len(examples):
        examples.append("…")
    return f"{count} ({', '.join(examples)})"


def _decode_signatures(text: str, version: int) -> np.ndarray:
    if version > 1:
        return np.frombuffer(b64decode(text), SIGNATURE)
    return np.frombuffer(b64decode(text), "<u8").astype(">u8").view("S8").astype(SIGNATURE)


def _collect_signatures(table: ImageTable) -> np.ndarray:
    """Return the distinct signatures of the images in `table`, and of their source images."""
    digests = np.concatenate([table.digests, table.origins])
    return np.unique(encode_signatures(digests[digests != ""]))


def _match_rows(table: ImageTable, references: np.ndarray) -> np.ndarray:
    """Return which rows of `table` are in `references`, or have their source image there."""
    is_match = np.zeros(len(table), bool)
    for digests in (table.digests, table.origins):
        if len(references) and any(digests):
            is_match |= find_copies(encode_signatures(digests), references) >= 0
    return is_match
