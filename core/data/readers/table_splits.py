"""Assigns the rows of a CSV file to splits."""

from functools import cache

import numpy as np

from greyreid.core.data.ground_truth import split_query_gallery
from greyreid.core.data.readers.csv_files import CsvTable
from greyreid.core.data.table import SPLITS, TEST_SPLITS, DataSet, ImageTable

ROLE_COLUMNS = {"query": "is_query", "gallery": "is_gallery"}  # as in Open Metric Learning

_SPLIT_ALIASES = {
    **dict.fromkeys(("training", "bounding_box_train", "image_train", "bbox_train"), "train"),
    **dict.fromkeys(("probe", "image_query"), "query"),
    **dict.fromkeys(("testing", "bounding_box_test", "image_test", "bbox_test"), "test"),
}
_TRUE, _FALSE = {"true", "1", "yes"}, {"false", "0", "no", "", "nan", "none"}


def assign_splits(
    table: CsvTable, rows: ImageTable, keep_mask: np.ndarray, phrases: list[str]
) -> DataSet:
    """Return the dataset of a table that names its splits, by the same rules as for directories.

    Args:
        table: Has a non-empty `split` column, or one of `ROLE_COLUMNS`.
        rows: One for each row of `table`.
        keep_mask: Bool [N]: the rows to use.
        phrases: State for the user where the labels came from.
    """
    names = _normalize_column(table, "split")
    masks = {split: names == split for split in SPLITS}
    for split, column in ROLE_COLUMNS.items():
        masks[split] |= _read_flags(table, column) & ~masks["train"]
    if not any(names):
        masks["train"] = ~(masks["query"] | masks["gallery"])

    is_unassigned = ~np.any(list(masks.values()), axis=0)
    other_names = set(names[is_unassigned])
    if invalid_names := other_names.difference(TEST_SPLITS):
        row = next(int(row) for row in np.flatnonzero(is_unassigned) if names[row] in invalid_names)
        problem = f"unknown split {names[row]!r}; use {', '.join(SPLITS)} or test"
        raise table.make_error(row, problem)
    unused_names = [name for name in TEST_SPLITS if name in other_names]
    test_name = unused_names.pop(0) if unused_names and not masks["gallery"].any() else None
    if test_name:
        masks["gallery"] = is_unassigned & (names == test_name)
        phrases = [*phrases, f"the gallery is the split {test_name}"]

    train, query, gallery = (rows[masks[split] & keep_mask] for split in SPLITS)
    if test_name and not len(query) and all(gallery.identities):
        query, gallery = split_query_gallery(gallery)
        phrases = [*phrases, "queries are selected from it"]
    warnings = tuple(
        f"{np.sum(is_unassigned & (names == name)):,} rows of the split {name} are excluded, since "
        "another split is the gallery"
        for name in unused_names
    )
    return DataSet(
        table.path, "table", train, query, gallery, interpretation=tuple(phrases), warnings=warnings
    )


def _normalize_column(table: CsvTable, name: str) -> np.ndarray:
    """Return the column `name` in lower case and without aliases; all empty if there is none."""
    normalize = cache(lambda text: _SPLIT_ALIASES.get(text.lower(), text.lower()))
    column = table.columns.get(name, [""] * table.row_count)
    return np.array(list(map(normalize, column)), object)


def _read_flags(table: CsvTable, name: str) -> np.ndarray:
    """Return the column `name` as bool [N], or raise `UserError` with the invalid line."""
    flags = _normalize_column(table, name).tolist()
    if invalid_flags := set(flags) - _TRUE - _FALSE:
        row = next(row for row, flag in enumerate(flags) if flag in invalid_flags)
        raise table.make_error(row, f"{name} is {flags[row]!r}; use True or False")
    return np.fromiter(map(_TRUE.__contains__, flags), bool, len(flags))
