"""Features with their labels as arrays, and the `.npz` file that serialises them."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from greyreid.core.data.hashes import DIGEST_PATTERN
from greyreid.core.data.readers.headers import Header, parse_time_unit
from greyreid.core.data.table import JUNK, ImageTable
from greyreid.core.data.times import parse_times
from greyreid.core.gallery.npz_reader import convert_to_texts, get_scalar, read_arrays
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.unfinished import Markers, decode_markers, encode_markers
from greyreid.core.retrieval.validation import require_same_model
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, check_format_version
from greyreid.core.runtime.outputs import OutputType

FORMAT_VERSION = 1
# Each label array's table column. A file may use any of that column's aliases as the array's name.
_LABEL_ARRAYS = {
    "paths": "path",
    "identities": "identity",
    "cameras": "camera",
    "tracks": "track",
    "times": "time",
}
_OTHER_ARRAYS = (
    *("features", "format", "fingerprint", "digests", "learnt", "labelled_by", "source_names"),
    *("unfinished", "unfinished_sources", "tombstones"),
)


def _is_embeddings_file(path: Path) -> bool:
    try:
        return {"features", "format"} <= set(read_arrays(path, ())[1])
    except UserError:
        return False


EMBEDDINGS_FILE = OutputType("a file of embeddings", _is_embeddings_file)


@dataclass(frozen=True)
class Embeddings:
    """N embeddings with their labels. Create them with `Embeddings.of` or `Embeddings.load`.

    Attributes:
        features: Float32 [N, D].
        labels: Text columns [N], such as `paths`, `identities` and `cameras`; "" means unknown.
        fingerprint: The fingerprint of the model that computed the features, or "" if it is
            unknown.
        numeric_labels: The names of the label columns that were passed as numbers.
        seen_in_training: Bool [N]: whether the model was trained on each row's identity.
        sources: Text [N]: the input that each row was embedded from.
        unfinished_sources: The inputs that `embed` has started and not finished.
        tombstones: The keys of images that were erased with their crops, which `embed` skips.
    """

    features: np.ndarray
    labels: ImageTable
    fingerprint: str = ""
    numeric_labels: frozenset[str] = frozenset()
    seen_in_training: np.ndarray | None = None
    sources: np.ndarray | None = None
    unfinished_sources: Markers = ()
    tombstones: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # The gallery that `open_gallery` built from these arrays, for reuse by the next search.
    search_cache: dict[str, Any] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def of(cls, features: Any, fingerprint: str = "", **labels: Any) -> Self:
        """Create embeddings from arrays.

        Args:
            features: A numeric array [N, D].
            fingerprint: The fingerprint of the model that computed `features`, if it is known.
            **labels: Any of `paths`, `identities`, `cameras`, `tracks` and `times`, each with N
                strings or integers. Times may also be floats.

        Returns:
            The embeddings. If `features` is a writable, contiguous float32 array, it is not copied.

        Raises:
            UserError: An array has the wrong shape or dtype.
        """
        features = np.asarray(features)
        if features.ndim != 2 or features.dtype.kind not in "fiu" or not features.size:
            raise UserError(
                "features must be a non-empty numeric array [N, D], not "
                f"{features.dtype} {features.shape}"
            )
        columns = {"paths": np.full(len(features), "", object)}
        numeric_labels = set()
        for name, column in labels.items():
            if name not in _LABEL_ARRAYS:
                raise UserError(f"unknown label {name}; use {', '.join(_LABEL_ARRAYS)}")
            values = np.asarray(column)
            if values.size != len(features):
                raise UserError(f"{len(features)} features have {values.size} {name}")
            if values.dtype.kind in "fiu" and name != "times":
                if not (abs(values) < 2.0**63).all() or (values != values.round()).any():
                    raise UserError(f"{name} must be strings or integers")
                values = values.astype(np.int64)
                numeric_labels.add(name)
            columns[name] = convert_to_texts(values, name)
        if "identities" in columns:
            columns["identities"][columns["identities"] == "-1.0"] = JUNK
        with np.errstate(over="ignore"):  # an infinite feature is rejected when it is compared
            features = np.require(features, np.float32, ["C", "W"])
        return cls(
            features, ImageTable.from_columns(**columns), fingerprint, frozenset(numeric_labels)
        )

    @classmethod
    def load(cls, file: StrPath) -> Self:
        """Read all features and labels of a gallery.

        Args:
            file: An `.npz` file, or a store directory.

        Returns:
            The embeddings, as copies in memory.

        Raises:
            UserError: `file` is missing, empty, corrupt or from a newer release.
        """
        if not os.path.isdir(file):
            return cls._read_npz(file)
        with (store := Store.from_directory(file)).begin_read():
            embeddings = cls.from_store(store)
        if not len(embeddings):
            raise UserError(f"the gallery {file} is empty")
        return embeddings

    @classmethod
    def from_source(cls, source: Any) -> Self:
        """Return `source` if it is `Embeddings`, and otherwise `Embeddings.load(source)`."""
        return source if isinstance(source, cls) else cls.load(source)

    @classmethod
    def from_store(cls, store: Store) -> Self:
        """Return a copy of all rows of `store`, in slot order. Call it within a transaction."""
        rows = store.get_rows(store.get_image_slots())
        return cls(
            store.get_vectors("images").features[rows.slots],
            rows.labels,
            store.fingerprint,
            seen_in_training=rows.seen_in_training,
            sources=rows.sources,
            unfinished_sources=store.get_unfinished_sources(),
            tombstones=store.get_tombstones(),
        )

    def save(self, file: StrPath) -> None:
        """Write the embeddings atomically to an `.npz` file.

        Args:
            file: The output path. An existing file must be one that greyreid wrote.

        Raises:
            UserError: `file` cannot be replaced.
        """
        arrays: dict[str, Any] = {"format": FORMAT_VERSION, "features": self.features}
        for name in (*_LABEL_ARRAYS, "digests", "labelled_by"):
            if any(column := getattr(self.labels, name)):
                arrays[name] = column.astype(np.int64 if name in self.numeric_labels else str)
        if self.seen_in_training is not None:
            arrays["learnt"] = self.seen_in_training
        if self.sources is not None and any(self.sources):
            arrays["source_names"] = self.sources.astype(str)
        if len(self.tombstones):
            arrays["tombstones"] = self.tombstones
        if self.unfinished:
            arrays["unfinished_sources"] = encode_markers(self.unfinished_sources)
        if self.fingerprint:
            arrays["fingerprint"] = self.fingerprint
        if self.unfinished:  # the flag that earlier releases read
            arrays["unfinished"] = True
        with EMBEDDINGS_FILE.write_atomically(file) as temporary, temporary.open("wb") as output:
            np.savez(output, **arrays)

    def __len__(self) -> int:
        return len(self.features)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"search_cache": {}}

    @property
    def embedding_dim(self) -> int:
        """The embedding dimension D."""
        return self.features.shape[1]

    @property
    def unfinished(self) -> bool:
        """Whether an `embed` command into this gallery is incomplete."""
        return bool(self.unfinished_sources)

    @property
    def is_appendable(self) -> bool:
        """Whether the model's fingerprint and each row's content digest are recorded."""
        return bool(self.fingerprint) and all(self.labels.digests)

    def get_rows(self) -> GalleryRows:
        """Return all columns but the features, in the form that a store takes."""
        empty_texts = np.full(len(self), "", object)
        seen_in_training = (
            np.zeros(len(self), bool) if self.seen_in_training is None else self.seen_in_training
        )
        sources = empty_texts if self.sources is None else self.sources
        return GalleryRows(self.labels, empty_texts, seen_in_training, sources)

    def select_rows(self, keep_mask: np.ndarray) -> Self:
        """Return the rows where the bool array `keep_mask` [N] is true."""
        if keep_mask.all():
            return self
        return replace(
            self,
            features=self.features[keep_mask],
            labels=self.labels[keep_mask],
            seen_in_training=None
            if self.seen_in_training is None
            else self.seen_in_training[keep_mask],
            sources=None if self.sources is None else self.sources[keep_mask],
        )

    def align_labels(self, other: Self) -> ImageTable:
        """Return the labels, without zero padding where `other` has numbers: `0007` equals 7."""
        columns = {}
        for name in other.numeric_labels - self.numeric_labels:
            texts = getattr(self.labels, name)
            unpadded = [(text.lstrip("0") or "0") if text.isdecimal() else text for text in texts]
            columns[name] = np.array(unpadded, object)
        return replace(self.labels, **columns)

    @classmethod
    def _read_npz(cls, file: StrPath) -> Self:
        all_names = read_arrays(file, ())[1]
        indices = Header(0, "", all_names).get_column_indices(
            list(_LABEL_ARRAYS.values()), Path(file)
        )
        stored_names = {
            name: all_names[indices[column]]
            for name, column in _LABEL_ARRAYS.items()
            if column in indices
        }
        arrays, _ = read_arrays(file, {*_OTHER_ARRAYS, *stored_names.values()})
        try:
            if "features" not in arrays:
                raise UserError(f"it has no `features`, only {', '.join(all_names[:20])}")
            check_format_version(
                file, get_scalar(arrays, "format", "iu", FORMAT_VERSION), FORMAT_VERSION
            )
            # An array with an alias as its name is a label only if it has one value per row.
            labels = {
                name: arrays[stored_name]
                for name, stored_name in stored_names.items()
                if name == stored_name
                or (arrays[stored_name].size,) == arrays["features"].shape[:1]
            }
            if "times" in labels and (unit := parse_time_unit(stored_names["times"])):
                times = convert_to_texts(labels["times"], "times")
                labels["times"] = np.array(parse_times(times, unit))
            fingerprint = get_scalar(arrays, "fingerprint", "U", "")
            return cls.of(arrays["features"], fingerprint, **labels)._add_metadata(arrays)
        except UserError as error:
            raise UserError(f"cannot read embeddings from {file}: {error}") from None

    def _add_metadata(self, arrays: dict[str, np.ndarray]) -> Self:
        """Return a copy with the validated `arrays` that `embed` stores besides the labels."""
        labels = self.labels
        if (digests := arrays.get("digests")) is not None:
            labels = replace(labels, digests=convert_to_texts(digests, "digests"))
            is_digest = re.compile(f"({DIGEST_PATTERN})?").fullmatch
            if digests.size != len(self) or not all(map(is_digest, labels.digests)):
                raise UserError("its array `digests` is corrupt")
        for name, dtype_code in {"learnt": "b", "labelled_by": "U", "source_names": "U"}.items():
            array = arrays.get(name)
            if array is not None and (array.dtype.kind, array.shape) != (dtype_code, (len(self),)):
                raise UserError(f"its array `{name}` is corrupt")
        texts = {
            name: convert_to_texts(arrays[name], name)
            for name in ("labelled_by", "source_names")
            if name in arrays
        }
        tombstones = arrays.get("tombstones", self.tombstones)
        if tombstones.dtype != np.int64 or tombstones.ndim != 1:
            raise UserError("its array `tombstones` is corrupt")
        markers_json = get_scalar(arrays, "unfinished_sources", "U", "")
        is_unfinished = get_scalar(arrays, "unfinished", "b", False)
        return replace(
            self,
            labels=replace(labels, labelled_by=texts.get("labelled_by", labels.labelled_by)),
            seen_in_training=arrays.get("learnt"),
            sources=texts.get("source_names"),
            unfinished_sources=decode_markers(markers_json, is_unfinished),
            tombstones=tombstones,
        )


def require_comparable_embeddings(gallery: Embeddings, other: Embeddings) -> None:
    """Raise a `UserError` if `gallery` and `other` are known to come from different models."""
    require_same_model(
        gallery.fingerprint, gallery.embedding_dim, other.fingerprint, other.embedding_dim
    )
