"""The in-memory index of a dataset: one row per image, with its path and labels."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from greyreid.core.runtime.errors import UserError

JUNK = "-1"  # the identity of an image that is excluded from training and scoring
DISTRACTOR = "0000"  # in Market-1501's gallery, one label for many identities that have no query
MODEL_LABELLER = "model"  # the `labelled_by` of a row whose identity is an unconfirmed prediction
MAX_ROWS = 20_000_000
SPLITS = ("train", "query", "gallery")
TEST_SPLITS = ("test", "val", "valid", "validation")  # without a gallery, the first present is used
COLORS_FILE = "colors.csv"  # in a dataset's directory: the clothing colours of each identity


@dataclass(frozen=True)
class ImageTable:
    """An immutable table with one row per image. Index it with a slice, indices or a mask.

    Each column is an object array [N] of strings, in which "" is a missing value.

    Attributes:
        paths: The absolute path of each image.
        identities: The identity labels.
        cameras: The camera names.
        tracks: The track names, which need not be unique across cameras or days.
        upper_colors: The colour names of the upper garments.
        lower_colors: The colour names of the lower garments.
        times: The timestamps as text: a number, or an ISO 8601 date.
        sources: The name of each row's dataset, if the table joins several.
        origins: For a generated image, the digest of its source image.
        digests: The content hashes, or "" until they are computed.
        read_errors: The error message for each file that could not be decoded.
        labelled_by: `model` for an identity that `link` assigned; any other text means confirmed.
    """

    paths: np.ndarray
    identities: np.ndarray
    cameras: np.ndarray
    tracks: np.ndarray
    upper_colors: np.ndarray
    lower_colors: np.ndarray
    times: np.ndarray
    sources: np.ndarray
    origins: np.ndarray
    digests: np.ndarray
    read_errors: np.ndarray
    labelled_by: np.ndarray

    @classmethod
    def from_columns(cls, paths: Sequence[str] | np.ndarray = (), **columns: Any) -> Self:
        """Return a table of `paths` and `columns`, each of length N. Omitted columns are empty."""
        empty_column = np.full(len(paths), "", object)
        arrays = dict.fromkeys((column.name for column in fields(cls)), empty_column)
        for name, values in (columns | {"paths": paths}).items():
            arrays[name] = np.asarray(values, object)
        return cls(**arrays)

    @classmethod
    def concat_rows(cls, tables: Iterable[Self]) -> Self:
        """Return the rows of all `tables`, in order. A single non-empty table is not copied."""
        non_empty = [table for table in tables if len(table)] or [cls.from_columns()]
        if len(non_empty) == 1:
            return non_empty[0]
        return cls(*map(np.concatenate, zip(*(table.columns for table in non_empty), strict=True)))

    @property
    def columns(self) -> list[np.ndarray]:
        """All columns, in the order of the fields."""
        return [getattr(self, column.name) for column in fields(self)]

    @property
    def labels(self) -> list[np.ndarray]:
        """The columns `identities`, `cameras`, `tracks`, `upper_colors` and `lower_colors`."""
        return [self.identities, self.cameras, self.tracks, self.upper_colors, self.lower_colors]

    @property
    def is_model_labelled(self) -> np.ndarray:
        """Bool [N]: the rows whose identity is an unconfirmed prediction."""
        spellings = {text for text in set(self.labelled_by) if text.casefold() == MODEL_LABELLER}
        return np.fromiter(map(spellings.__contains__, self.labelled_by), bool, len(self))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        # Empty columns alias one array. Indexing it once keeps them aliased, which saves memory.
        distinct_columns = {id(column): column for column in self.columns}
        selected = {key: column[rows] for key, column in distinct_columns.items()}
        return type(self)(*(selected[id(column)] for column in self.columns))

    def get_identity_mask(self, identities: Collection[str]) -> np.ndarray:
        """Return bool [N]: the rows whose identity is in `identities`."""
        return np.fromiter(map(set(identities).__contains__, self.identities), bool, len(self))

    def get_counts(self) -> dict[str, int]:
        """Return the numbers of `images`, distinct `identities` and distinct `cameras`."""
        return {
            "images": len(self),
            "identities": len(set(self.identities) - {""}),
            "cameras": len(set(self.cameras) - {""}),
        }


@dataclass(frozen=True)
class DataSet:
    """The splits of one dataset, and how they were read.

    Attributes:
        root: The directory, CSV file or image that was read.
        layout: The name of its layout, such as "Market-1501", "folders" or "table".
        train: The training split.
        query: The queries of the test split.
        gallery: The gallery of the test split.
        is_presplit: False if the input defines no splits, in which case `train` has every image.
        junk: The rows with the identity `JUNK`, which are in no split.
        interpretation: Phrases for the user that state where each label came from.
        warnings: Messages about input that was ignored or may be mislabelled.
    """

    root: Path
    layout: str
    train: ImageTable = field(default_factory=ImageTable.from_columns)
    query: ImageTable = field(default_factory=ImageTable.from_columns)
    gallery: ImageTable = field(default_factory=ImageTable.from_columns)
    is_presplit: bool = field(default=True, kw_only=True)
    junk: ImageTable = field(default_factory=ImageTable.from_columns, kw_only=True)
    interpretation: tuple[str, ...] = field(default=(), kw_only=True)
    warnings: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def splits(self) -> dict[str, ImageTable]:
        """`train`, `query` and `gallery`, by name."""
        return {name: getattr(self, name) for name in SPLITS}

    @property
    def directory(self) -> Path:
        """`root` if it is a directory, and otherwise its parent."""
        return self.root if self.root.is_dir() else self.root.parent

    def map_splits(self, transform: Callable[[ImageTable], ImageTable]) -> Self:
        """Return this dataset with `transform` applied to each split. `junk` is unchanged."""
        splits: dict[str, Any] = {name: transform(split) for name, split in self.splits.items()}
        return replace(self, **splits)

    def require_identities(self) -> None:
        """Raise `UserError` unless the labels suffice for supervised training or scoring."""
        rows = ImageTable.concat_rows(self.splits.values())
        label_sources = "; ".join(self.interpretation)
        if len(unlabelled_paths := rows.paths[rows.identities == ""]):
            subject = "any image" if len(unlabelled_paths) == len(rows) else unlabelled_paths[0]
            raise UserError(
                f"{self.root} has no identity label for {subject} ({label_sources}). Pass a "
                "directory with one subdirectory per identity, or a CSV file with the columns "
                "path and identity, and optionally camera and track"
            )
        if self.layout == "folders" and len(identities := set(rows.identities)) == 1:
            raise UserError(
                f"{self.root} has only one identity, {min(identities)!r} ({label_sources}). Pass "
                "the directory that has one subdirectory per identity"
            )
        if any(rows.cameras) and not all(rows.cameras):
            raise UserError(
                f"{self.root} has no camera for {rows.paths[rows.cameras == ''][0]}, unlike for "
                "other images; label either all images with a camera, or none"
            )


def encode_labels(*columns: np.ndarray) -> list[np.ndarray]:
    """Return int64 codes [N] for each of the string `columns`, from one vocabulary.

    Codes follow the sorted order of the strings, so all ranks compute the same ones.
    """
    codes = {text: code for code, text in enumerate(sorted(set().union(*columns)))}
    return [
        np.fromiter(map(codes.__getitem__, column), np.int64, len(column)) for column in columns
    ]


def group_rows_by_code(codes: np.ndarray) -> list[np.ndarray]:
    """Return, for each code from 0 to `codes.max()`, the ascending indices of its rows."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def check_row_limit(row_count: int, source: Path) -> None:
    """Raise `UserError` if `row_count`, the number of images in `source`, exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise UserError(f"{source} has more than the limit of {MAX_ROWS:,} images; split it")
