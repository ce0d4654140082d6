"""Seeded, identity-disjoint training, validation and test splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from greyreid.core.config.schema import DataConfig
from greyreid.core.data.confirmation import CONFIRMATION_ADVICE, find_unconfirmed_identities
from greyreid.core.data.ground_truth import get_exclusion_groups, split_query_gallery
from greyreid.core.data.hashes import FileHasher, add_content_hashes, hash_files
from greyreid.core.data.provenance import Provenance, format_identities, hash_name
from greyreid.core.data.table import DataSet, ImageTable, encode_labels, group_rows_by_code
from greyreid.core.runtime.errors import UserError


@dataclass(frozen=True)
class Partition:
    """The splits that one run uses, with content hashes.

    Attributes:
        data: The training, query and gallery splits.
        validation: The images of the identities that are held out of `data.train`.
        excess_images: The images of training identities that exceed `data.max_per_track`.
        notes: Messages that explain why fewer identities are held out than were requested.
    """

    data: DataSet
    validation: ImageTable
    excess_images: ImageTable
    notes: tuple[str, ...] = ()

    @property
    def all_images(self) -> ImageTable:
        """The validation, training, query and gallery images, in that order."""
        return ImageTable.concat_rows([self.validation, *self.data.splits.values()])

    def get_provenance(self) -> Provenance:
        """Return the provenance of a model that is trained from scratch on these splits."""
        return Provenance.from_tables(
            ImageTable.concat_rows([self.data.train, self.excess_images]), self.validation
        )


def partition_data(
    data: DataSet,
    config: DataConfig,
    inherited: Provenance | None = None,
    hasher: FileHasher = hash_files,
) -> Partition:
    """Hash the images of `data`, and hold out its test and validation identities.

    Args:
        data: The dataset. It keeps its test split if it has one.
        config: Has the fractions to hold out, the seed, and the limit of images per track.
        inherited: The provenance of the run's initial model. Identities that this model has seen
            are never held out, nor are model-labelled ones.
        hasher: Replaces `hash_files`, for example to distribute the work over ranks.

    Raises:
        UserError: A split is requested, but fewer than two identities could be scored in it.
    """
    if not config.use_test:
        data = replace(data, query=ImageTable.from_columns(), gallery=ImageTable.from_columns())
    data = data.map_splits(lambda split: add_content_hashes(split, hasher))
    seen = (inherited or Provenance()).find_seen_identities(data.train)
    notes = []
    if unconfirmed := find_unconfirmed_identities(*data.splits.values()):
        data = _drop_from_test_split(data, unconfirmed)
        notes.append(
            f"A model labelled {format_identities(unconfirmed)} in {data.root}, so they are "
            f"excluded from validation and test scores. {CONFIRMATION_ADVICE}."
        )

    def hold_out_identities(
        pool: ImageTable, split_name: str, fraction: float
    ) -> tuple[ImageTable, ImageTable]:
        """Return the remaining rows of `pool`, and those of `fraction` of its identities."""
        if not fraction or not len(pool) or not all(pool.identities):
            return pool, ImageTable.from_columns()
        scorable = set(split_query_gallery(pool)[0].identities)
        if len(scorable) < 2 and not unconfirmed:
            raise UserError(
                f"cannot hold out a {split_name} split: fewer than two identities appear in more "
                f"than one {get_exclusion_groups(pool)[0]}. Add such images, or set "
                "data.test_fraction=0 and data.val_fraction=0 to train without scores"
            )
        requested_count = max(2, round(fraction * len(set(pool.identities))))
        seed = f"{split_name} {config.split_seed}"
        candidates = _shuffle_identities(scorable - seen - unconfirmed, seed)
        selected = candidates[:requested_count] if len(candidates) > 1 else []
        if seen and len(selected) < requested_count:
            notes.append(
                f"The initial model was trained on {format_identities(seen)} of {data.root}, "
                f"which leaves {len(selected) or 'no'} unseen identities for the {split_name} "
                "split."
            )
        is_held_out = pool.get_identity_mask(selected)
        return pool[~is_held_out], pool[is_held_out]

    train = data.train
    if not data.is_presplit:
        train, test = hold_out_identities(train, "test", config.test_fraction)
        query, gallery = split_query_gallery(test if config.use_test else ImageTable.from_columns())
        data = replace(data, query=query, gallery=gallery)
    train, validation = hold_out_identities(train, "validation", config.val_fraction)
    keep_mask = _subsample_tracks(train, config.max_per_track)
    data = replace(data, train=train[keep_mask])
    return Partition(data, validation, train[~keep_mask], tuple(notes))


def join_sources(parts: Sequence[Partition]) -> Partition:
    """Concatenate the partitions `parts` of several datasets, keeping their labels distinct."""
    if len(parts) == 1:
        return parts[0]
    names = get_source_names([part.data for part in parts])

    def concatenate_sources(tables: Sequence[ImageTable]) -> ImageTable:
        return ImageTable.concat_rows(map(_prefix_labels, tables, range(1, len(parts) + 1), names))

    tables_by_split = zip(*(part.data.splits.values() for part in parts), strict=True)
    return Partition(
        DataSet(parts[0].data.root, "several", *map(concatenate_sources, tables_by_split)),
        concatenate_sources([part.validation for part in parts]),
        concatenate_sources([part.excess_images for part in parts]),
        tuple(note for part in parts for note in part.notes),
    )


def get_source_names(sources: Sequence[DataSet]) -> list[str]:
    """Return the base name of each of `sources`, with its 1-based position if it is not unique."""
    names = [data.root.name for data in sources]
    return [name if names.count(name) == 1 else f"{name} {i}" for i, name in enumerate(names, 1)]


def group_by_source(table: ImageTable) -> dict[str, ImageTable]:
    """Return the rows of `table` by the name of their dataset, which is "" if there is one."""
    return {name: table[table.sources == name] for name in dict.fromkeys(table.sources)}


def _prefix_labels(table: ImageTable, source_number: int, source_name: str) -> ImageTable:
    """Prefix each label with `source_number`, which unlike the name survives moving the data."""
    identities, cameras, tracks = (
        np.where(column == "", "", f"{source_number}/" + column)
        for column in (table.identities, table.cameras, table.tracks)
    )
    sources = np.full(len(table), source_name, object)
    return replace(table, identities=identities, cameras=cameras, tracks=tracks, sources=sources)


def _drop_from_test_split(data: DataSet, identities: set[str]) -> DataSet:
    """Remove `identities` from query and gallery. If either becomes empty, empty both."""
    query, gallery = (
        split[~split.get_identity_mask(identities)] for split in (data.query, data.gallery)
    )
    if not (len(query) and len(gallery)):
        query = gallery = ImageTable.from_columns()
    return replace(data, query=query, gallery=gallery)


def _shuffle_identities(identities: set[str], seed: str) -> list[str]:
    """Return `identities` in a seeded order that is stable when other identities are added."""
    return sorted(identities, key=lambda identity: hash_name(f"{seed} {identity}"))


def _subsample_tracks(table: ImageTable, max_per_track: int | None) -> np.ndarray:
    """Return bool [N]: at most `max_per_track` evenly spaced rows of each track of `table`."""
    keep_mask = np.ones(len(table), bool)
    if not max_per_track:
        return keep_mask
    # Trackers reuse their ids between cameras.
    (track_codes,) = encode_labels(table.identities + "\n" + table.cameras + "\n" + table.tracks)
    for rows in group_rows_by_code(track_codes):
        if len(rows) > max_per_track and table.tracks[rows[0]]:
            positions = np.linspace(0, len(rows) - 1, max_per_track).round().astype(int)
            keep_mask[rows] = False
            keep_mask[rows[positions]] = True
    return keep_mask
