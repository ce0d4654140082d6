"""Reads a dataset from a CSV file with one row per image."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from greyreid.core.data.crops.records import find_deleted_crops
from greyreid.core.data.hashes import DIGEST_PATTERN
from greyreid.core.data.readers.csv_files import CsvTable, read_columns
from greyreid.core.data.readers.file_names import is_one_to_one, parse_file_names
from greyreid.core.data.readers.headers import parse_time_unit
from greyreid.core.data.readers.table_splits import ROLE_COLUMNS, assign_splits
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.data.times import TimeError, parse_times
from greyreid.core.runtime.errors import UserError

# The field of `ImageTable` that each CSV column is read into.
FIELD_BY_COLUMN = {
    "path": "paths",
    "identity": "identities",
    "camera": "cameras",
    "track": "tracks",
    "upper_color": "upper_colors",
    "lower_color": "lower_colors",
    "time": "times",
    "origin_digest": "origins",
    "labelled_by": "labelled_by",
}
BASE_COLUMNS = tuple(FIELD_BY_COLUMN)[:6]  # a path and `ImageTable.labels`

SPLIT_COLUMNS = ("split", *ROLE_COLUMNS.values())

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")


def read_table(path: Path, ignored_columns: Collection[str] = ()) -> DataSet:
    """Return the dataset that the CSV file `path` lists, as if it lacked `ignored_columns`."""
    optional_columns = (*FIELD_BY_COLUMN, *SPLIT_COLUMNS, "date")[1:]
    table = read_columns(path, "path", [n for n in optional_columns if n not in ignored_columns])
    if not table.row_count:
        raise UserError(f"{path} lists no images")
    table = _join_date_column(table)
    columns = {name: column for name, column in table.columns.items() if any(column)}
    _validate_columns(table, columns)
    # A run's table has canonical times already, and may join sources with different clocks.
    if "time" in columns and not table.header.has_digests:
        columns["time"] = _read_times(table)

    columns["path"] = resolve_paths(path, columns["path"])
    fields = {field: columns[name] for name, field in FIELD_BY_COLUMN.items() if name in columns}
    rows = ImageTable.from_columns(**fields)
    phrases = [f"columns {', '.join(_format_column(table, name) for name in columns)}"]
    name_rows = None if "camera" in table.columns else parse_file_names(columns["path"])
    if (
        name_rows
        and all(name_rows.cameras)
        and ("identity" in ignored_columns or is_one_to_one(rows.identities, name_rows.identities))
    ):
        rows = replace(rows, cameras=name_rows.cameras)
        phrases.append("cameras are from the file names")
    if table.ignored_titles:
        phrases.append(f"ignored columns {', '.join(map(repr, table.ignored_titles[:30]))}")

    is_deleted = find_deleted_crops(columns["path"])
    if is_deleted.all():
        raise UserError(f"all the crops that {path} lists have been deleted")
    if is_deleted.any():
        phrases.append(f"{is_deleted.sum():,} deleted crops are excluded")
    if columns.keys() & SPLIT_COLUMNS:
        return assign_splits(table, rows, ~is_deleted, phrases)
    rows = rows[~is_deleted] if is_deleted.any() else rows
    return DataSet(path, "table", rows, is_presplit=False, interpretation=tuple(phrases))


def _format_column(table: CsvTable, name: str) -> str:
    title = table.get_title(name)
    return name if title == name else f"{name} from {title!r}"


def _join_date_column(table: CsvTable) -> CsvTable:
    """Return `table` with each time of day prefixed by its date, or else without its dates."""
    if "date" not in table.columns:
        return table
    dates, times = table.columns["date"], table.columns.get("time", [])
    if any(dates) and any(map(_TIME_OF_DAY.match, times)):
        joined = [
            f"{date} {time}".strip() if _TIME_OF_DAY.match(time) else time
            for date, time in zip(dates, times, strict=True)
        ]
        return replace(table, columns=table.columns | {"time": joined})
    return replace(
        table,
        column_indices={name: i for name, i in table.column_indices.items() if name != "date"},
        columns={name: column for name, column in table.columns.items() if name != "date"},
    )


def _read_times(table: CsvTable) -> list[str]:
    """Return the canonical times of `table`, or raise `UserError` with the invalid line."""
    texts = table.columns["time"]
    try:
        return parse_times(texts, parse_time_unit(table.get_title("time")))
    except TimeError as error:
        raise table.make_error(texts.index(error.text), str(error)) from None


def _validate_columns(table: CsvTable, columns: dict[str, list[str]]) -> None:
    """Raise `UserError` for a missing or implausible label in the non-empty `columns`."""
    if not table.header.has_digests:  # a run's table may join sources that lack a label
        if "identity" in columns:
            table.require_values("identity")
        if "" in columns.get("camera", ()):
            row = columns["camera"].index("")
            raise table.make_error(row, f"no camera for {columns['path'][row]}; fill it in")
    if "identity" in columns and table.row_count > 2:
        _reject_ambiguous_identity_column(table)
    for row, origin in enumerate(columns.get("origin_digest", ())):
        if origin and not re.fullmatch(DIGEST_PATTERN, origin):
            raise table.make_error(row, f"the origin_digest {origin!r} is not a valid digest")


def _reject_ambiguous_identity_column(table: CsvTable) -> None:
    """Raise `UserError` for an `id` that is unique in every row, or a constant `label`."""
    title, distinct_count = table.get_title("identity"), len(set(table.columns["identity"]))
    if title.lower() == "id" and distinct_count == table.row_count:
        alternative = "a row number"
    elif title.lower() == "label" and distinct_count == 1:
        alternative = "a detector's class"
    else:
        return
    raise UserError(
        f"{table.path}: the column {title!r} may be the identity, or {alternative}. Rename it to "
        "identity if it is the identity, and otherwise to any other name"
    )


def resolve_paths(table_path: Path, names: list[str]) -> list[str]:
    """Return the absolute paths of `names`, which the table at `table_path` lists."""
    directory = os.path.join(table_path.parent, "")
    joined = "/".join(["", *names, ""])
    if "/." not in joined and "//" not in joined:  # fast path: all are relative and normalised
        return [directory + name for name in names]
    real_path = os.path.realpath(directory)  # the parent of a symbolic link is its target's parent
    return [os.path.normpath(os.path.join(real_path if ".." in n else directory, n)) for n in names]
