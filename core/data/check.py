"""Validates a dataset before a run: unreadable files, leakage, and queries with no match."""

from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from greyreid.core.data.ground_truth import GroundTruth
from greyreid.core.data.hashes import encode_image_contents, format_read_errors
from greyreid.core.data.splits import Partition, group_by_source
from greyreid.core.data.table import ImageTable, encode_labels
from greyreid.core.data.tracks import group_tracks
from greyreid.core.runtime.errors import UserError, format_item_list, join_lines
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_SPLIT_NAMES = ("validation", "training", "test")  # in the order of `Partition.all_images`


@dataclass
class DataCheckResult:
    """The messages of `check_data`. The field names are the JSON keys of `data check`."""

    problems: list[str] = field(default_factory=list)  # errors, each of which prevents a run
    warnings: list[str] = field(default_factory=list)

    def log_and_raise(self) -> None:
        """Log the warnings, then raise one `UserError` with all problems, if there are any."""
        for warning in self.warnings:
            logger.warning(warning)
        if self.problems:
            raise UserError(join_lines(self.problems))


def check_data(data_partition: Partition, needs_pairs: bool = True) -> DataCheckResult:
    """Return all errors and warnings for `data_partition`.

    Args:
        data_partition: The splits to validate, with content hashes.
        needs_pairs: Whether the method needs positive pairs: two images of one identity.
    """
    data, images = data_partition.data, data_partition.all_images
    result = DataCheckResult()
    if message := format_read_errors(images):
        result.problems.append(message)
    if not len(images):
        result.problems.append(f"{data.root} contains no images")
    _check_identity_leakage(data_partition, result)
    _check_duplicate_images(data_partition, images, result)
    _check_track_identities(images, result)
    if needs_pairs and len(data.train):
        _check_positive_pairs(data_partition, result)
    queries, galleries = group_by_source(data.query), group_by_source(data.gallery)
    for name in queries | galleries:
        _check_queries(
            queries.get(name, ImageTable.from_columns()),
            galleries.get(name, ImageTable.from_columns()),
            result,
        )
    return result


def format_identity_shortage(identity_count: int, batch_identities: int) -> str | None:
    """Return an error message if `identity_count` is below `batch_identities`, or else None."""
    if identity_count >= batch_identities:
        return None
    fix = "training needs at least 2"
    if identity_count > 1:
        fix = f"set batch.identities={identity_count} or less"
    return (
        f"a batch needs {batch_identities} identities, but the training split has "
        f"{identity_count}; {fix}"
    )


def _check_identity_leakage(data_partition: Partition, result: DataCheckResult) -> None:
    data = data_partition.data
    training_identities = {*data.train.identities, *data_partition.validation.identities}
    test_identities = {*data.query.identities, *data.gallery.identities} - {""}
    if leaked_identities := sorted(training_identities & test_identities):
        heading = (
            f"{len(leaked_identities)} identities are in both training and test, which inflates "
            "scores. Keep each in one split, or rename it if the label denotes two identities:"
        )
        result.problems.append(format_item_list(heading, leaked_identities))


def _check_duplicate_images(
    data_partition: Partition, images: ImageTable, result: DataCheckResult
) -> None:
    """Report copies in two splits or under two identities. `images` has all splits' rows."""
    data = data_partition.data
    (content_codes,) = encode_image_contents(images)
    _, first_indices, inverse = np.unique(content_codes, return_index=True, return_inverse=True)
    first_copies = first_indices[inverse]  # for each row, the first row with the same content
    sizes = [len(data_partition.validation), len(data.train), len(data.query) + len(data.gallery)]
    split_names = np.repeat(np.array(_SPLIT_NAMES), sizes)

    def format_pairs(mask: np.ndarray) -> list[str]:
        paths = images.paths
        return [f"{paths[first_copies[row]]} and {paths[row]}" for row in np.flatnonzero(mask)]

    for first, second in combinations(_SPLIT_NAMES, 2):
        if pairs := format_pairs((split_names[first_copies] == first) & (split_names == second)):
            heading = f"{len(pairs)} images are in both {first} and {second}; remove one copy:"
            result.problems.append(format_item_list(heading, pairs))
    is_same_split = split_names[first_copies] == split_names
    has_other_identity = images.identities[first_copies] != images.identities
    if pairs := format_pairs(is_same_split & has_other_identity & (split_names != "test")):
        heading = f"{len(pairs)} training images have two identities; remove the mislabelled copy:"
        result.warnings.append(format_item_list(heading, pairs))


def _check_track_identities(rows: ImageTable, result: DataCheckResult) -> None:
    """Warn of each track that has several identities: a wrong label, or a tracker's id switch."""
    rows = rows[(rows.tracks != "") & (rows.identities != "")]
    labels = set(zip(rows.cameras, rows.tracks, rows.identities, strict=True))
    if len(labels) == len({(camera, track) for camera, track, _ in labels}):
        return  # Each track name has one identity, so the slower grouping can be skipped.
    order, starts = group_tracks(replace(rows, identities=np.full(len(rows), "", object)))
    codes = encode_labels(rows.identities)[0][order]
    is_mixed = np.minimum.reduceat(codes, starts) != np.maximum.reduceat(codes, starts)
    ends, descriptions = np.append(starts[1:], len(rows)), []
    for start, end in zip(starts[is_mixed], ends[is_mixed], strict=True):
        track = rows[order[start:end]]
        camera = f" of camera {track.cameras[0]}" if track.cameras[0] else ""
        identities = ", ".join(map(repr, sorted(set(track.identities))[:5]))
        descriptions.append(f"track {track.tracks[0]}{camera}: {identities}")
    if descriptions:
        heading = (
            f"{len(descriptions):,} tracks have more than one identity; correct the identities, "
            "or split each into one track per identity:"
        )
        result.warnings.append(format_item_list(heading, descriptions))


def _check_positive_pairs(data_partition: Partition, result: DataCheckResult) -> None:
    """Require two identities with two distinct images each, and warn if most have only one."""
    train = data_partition.data.train
    (identity_codes,), (content_codes,) = (
        encode_labels(train.identities),
        encode_image_contents(train),
    )
    pair_codes = identity_codes * (content_codes.max() + 1) + content_codes
    _, distinct_rows = np.unique(pair_codes, return_index=True)
    has_pair = np.bincount(identity_codes[distinct_rows]) > 1
    paired_count = has_pair.sum()
    if paired_count >= 2 and 2 * paired_count >= len(has_pair):
        return
    message = (
        f"only {paired_count} of the {len(has_pair)} training identities have two different "
        "images, and training needs such positive pairs; add more images of each identity"
    )
    if len(data_partition.all_images) > len(train) and not data_partition.data.is_presplit:
        message += ", or lower data.test_fraction"
    messages = result.problems if paired_count < 2 else result.warnings
    messages.append(message)


def _check_queries(query: ImageTable, gallery: ImageTable, result: DataCheckResult) -> None:
    """Require a query with a true match, and warn of each query that has none."""
    if not (len(query) and len(gallery)):
        empty_name = "gallery" if len(query) else "query"
        result.problems.append(f"the {empty_name} split is empty; scoring needs query and gallery")
        return
    ground_truth = GroundTruth(query, gallery)
    if len(unmatched_paths := query.paths[ground_truth.count_true_matches() == 0]):
        heading = (
            f"{len(unmatched_paths)} of {len(query)} queries cannot be scored, as the gallery has "
            f"no other image of their identity from another {ground_truth.rule}:"
        )
        messages = result.problems if len(unmatched_paths) == len(query) else result.warnings
        messages.append(format_item_list(heading, unmatched_paths))
