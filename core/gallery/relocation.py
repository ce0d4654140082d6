"""Matches incoming rows with stored ones, so that a row follows its file when that is moved."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.rows import GalleryRows, get_row_keys


@dataclass(frozen=True)
class RowMatching:
    """How N incoming rows relate to the stored rows. An index is -1 where there is no such row."""

    rows: GalleryRows  # the incoming rows, with the labels that they inherit
    row_indices: np.ndarray  # [N]: the stored row that each one updates
    feature_indices: np.ndarray  # [N]: a stored row with the same content, and so the same feature
    replaced_indices: np.ndarray  # the stored rows whose paths now have other content


def match_rows(stored: GalleryRows, incoming: GalleryRows, append: bool) -> RowMatching:
    """Match the `incoming` rows, whose keys are unique, with the `stored` ones.

    With `append`, an empty incoming label inherits the stored one, and a file that still exists at
    its stored path counts as copied, not as moved. A row with no file matches only by its key.
    """
    stored_keys, keys = get_row_keys(stored.labels), get_row_keys(incoming.labels)
    stored_contents = get_byte_digests(stored.labels.digests)
    contents = get_byte_digests(incoming.labels.digests)
    stored_paths, paths = stored.labels.paths, incoming.labels.paths
    content_by_key = dict(zip(keys, contents, strict=True))

    move_candidates = defaultdict(list)  # by content
    is_replaced = np.zeros(len(stored), bool)
    for index, (path, content) in enumerate(zip(stored_paths, stored_contents, strict=True)):
        if path and content_by_key.get(path) != content:
            move_candidates[content].append(index)
            is_replaced[index] = path in content_by_key

    index_by_key = {key: index for index, key in enumerate(stored_keys)}
    row_indices = np.full(len(incoming), -1)
    for position, (key, path, content) in enumerate(zip(keys, paths, contents, strict=True)):
        if key in index_by_key and stored_contents[index_by_key[key]] == content:
            row_indices[position] = index_by_key[key]
        elif path:
            for index in move_candidates.get(content, ()):
                old_path = stored_paths[index]
                if not append or old_path in content_by_key or _has_moved(old_path, path):
                    row_indices[position], is_replaced[index] = index, False
                    move_candidates[content].remove(index)
                    break

    rows = incoming
    if append and (row_indices >= 0).any():
        rows = _inherit_labels(stored, incoming, row_indices)
    index_by_content = {content: index for index, content in enumerate(stored_contents)}
    feature_indices = np.array([index_by_content.get(c, -1) for c in contents], np.int64)
    return RowMatching(rows, row_indices, feature_indices, np.flatnonzero(is_replaced))


def has_other_rows(stored: ImageTable, incoming: ImageTable) -> bool:
    """Return whether a `stored` row has no `incoming` key, nor a file with `incoming` content."""
    keys, contents = set(get_row_keys(incoming)), set(get_byte_digests(incoming.digests))
    rows = zip(get_row_keys(stored), stored.paths, get_byte_digests(stored.digests), strict=True)
    return not all(key in keys or (path and content in contents) for key, path, content in rows)


def _inherit_labels(
    stored: GalleryRows, incoming: GalleryRows, row_indices: np.ndarray
) -> GalleryRows:
    """Return `incoming`, with each empty label copied from the stored row at `row_indices`."""

    def merge_column(old_column: np.ndarray, column: np.ndarray, mask: np.ndarray) -> np.ndarray:
        column, mask = column.copy(), mask & (row_indices >= 0)
        column[mask] = old_column[row_indices[mask]]
        return column

    column_pairs = zip(stored.labels.columns, incoming.labels.columns, strict=True)
    labels = ImageTable(*(merge_column(old, new, new == "") for old, new in column_pairs))
    # The labeller and the source describe the identity, so they are inherited with it.
    is_inherited = incoming.labels.identities != labels.identities
    labelled_by = merge_column(stored.labels.labelled_by, incoming.labels.labelled_by, is_inherited)
    sources = merge_column(stored.sources, incoming.sources, is_inherited)
    return replace(incoming, labels=replace(labels, labelled_by=labelled_by), sources=sources)


def _has_moved(old_path: str, new_path: str) -> bool:
    """Return False if `new_path` is a copy. A second name for the same file counts as a move."""
    try:
        return os.path.samefile(old_path, new_path)
    except (OSError, ValueError):
        return True
