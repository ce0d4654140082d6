"""The retrieval ground truth: which gallery images are a query's true matches."""

from typing import Literal

import numpy as np

from greyreid.core.data.hashes import encode_image_contents
from greyreid.core.data.table import ImageTable, encode_labels, group_rows_by_code

ExclusionRule = Literal["camera", "track", "file", "none"]

# The description of each rule in reports, from the strictest rule to the most lenient.
EXCLUSION_RULES: dict[ExclusionRule, str] = {
    "camera": "across cameras: matches from the query's own camera are dropped",
    "track": "not across cameras: only matches from the query's own track are dropped",
    "file": "not across cameras: only the query itself and its copies are dropped",
    "none": "not across cameras: there are no cameras, tracks or paths, so no match is dropped",
}

_QUERY_STRIDE = 5  # for an identity that has one image in each exclusion group


def get_exclusion_groups(*tables: ImageTable) -> tuple[ExclusionRule, list[np.ndarray]]:
    """Return the strictest rule that the labels allow, and a group code [N] for each of `tables`.

    A match within the query's group is trivially easy, so scores exclude it. The group is the
    camera; with fewer than two cameras, the track; with no tracks, the file.
    """
    cameras = set().union(*(table.cameras for table in tables))
    if len(cameras) > 1 and "" not in cameras:
        return "camera", encode_labels(*(table.cameras for table in tables))
    if any(any(table.tracks) for table in tables):
        names = (np.where(table.tracks != "", table.tracks, table.paths) for table in tables)
        return "track", encode_labels(*names)
    if all(all(table.paths) for table in tables):
        return "file", encode_labels(*(table.paths for table in tables))
    return "none", [np.full(len(table), index) for index, table in enumerate(tables)]


class GroundTruth:
    """The true matches between a `query` table [Q] and a `gallery` table [G].

    A true match has the query's identity, is in another exclusion group, and is not its copy.

    Attributes:
        identity_codes: The identity codes of the queries [Q] and of the gallery [G].
        rule: What defines the exclusion groups.
    """

    def __init__(self, query: ImageTable, gallery: ImageTable) -> None:
        self.identity_codes = encode_labels(query.identities, gallery.identities)
        self.rule, self._group_codes = get_exclusion_groups(query, gallery)
        self._content_codes = encode_image_contents(query, gallery)

    def is_true_match(self, query_indices: np.ndarray, gallery_indices: np.ndarray) -> np.ndarray:
        """Return which same-identity pairs are true matches. The index arrays are broadcast."""
        query_groups, gallery_groups = self._group_codes
        query_contents, gallery_contents = self._content_codes
        is_other_group = query_groups[query_indices] != gallery_groups[gallery_indices]
        return is_other_group & (query_contents[query_indices] != gallery_contents[gallery_indices])

    def count_true_matches(self) -> np.ndarray:
        """Return int [Q]: the number of true matches of each query, without listing the pairs."""
        groups, contents = self._group_codes, self._content_codes
        count = self._count_equal_rows  # combined by inclusion and exclusion
        return count() - count(groups) - count(contents) + count(groups, contents)

    def _count_equal_rows(self, *code_pairs: list[np.ndarray]) -> np.ndarray:
        """Return int [Q]: the gallery rows that equal each query in identity and `code_pairs`."""
        keys = np.concatenate(self.identity_codes)
        for codes in map(np.concatenate, code_pairs):
            keys = np.unique(keys * (codes.max() + 1) + codes, return_inverse=True)[1]
        query_keys, gallery_keys = np.split(keys, [len(self.identity_codes[0])])
        return np.bincount(gallery_keys, minlength=len(keys))[query_keys]


def split_query_gallery(table: ImageTable) -> tuple[ImageTable, ImageTable]:
    """Split `table` into queries and a gallery, so that every query has a true match.

    Each identity with two or more exclusion groups gets one query from each group that has several
    images. If no group has several, every fifth image is a query.
    """
    is_query = np.zeros(len(table), bool)
    _, (group_codes,) = get_exclusion_groups(table)
    for rows in group_rows_by_code(encode_labels(table.identities)[0]):
        _, first_indices, sizes = np.unique(
            group_codes[rows], return_index=True, return_counts=True
        )
        if len(sizes) < 2:
            continue
        if sizes.max() > 1:
            is_query[rows[first_indices[sizes > 1]]] = True
        else:
            is_query[rows[::_QUERY_STRIDE]] = True
    return table[is_query], table[~is_query]
