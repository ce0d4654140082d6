"""Writes CSV tables to paths that users choose, and never overwrites one that was edited."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from greyreid.core.data.readers.cells import escape_formula
from greyreid.core.data.readers.csv_files import encode_rows, read_raw_columns, write_csv
from greyreid.core.data.readers.headers import Header
from greyreid.core.data.readers.tables import FIELD_BY_COLUMN, SPLIT_COLUMNS, resolve_paths
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.data.times.numbers import infer_unit
from greyreid.core.runtime.files import StrPath, hash_file
from greyreid.core.runtime.outputs import OutputType, lock_target, write_text

_FRACTION = re.compile(r"-?(0|[1-9]\d*)\.\d+", re.ASCII)  # as a string, -1.5 would be escaped
_REPLACED_COLUMNS = ("identity", "labelled_by")
_SOURCE_PREFIX = "source_"


def _get_digest_path(table: StrPath) -> Path:
    """Return the file beside `table` that holds its digest. CSV has no room for a marker."""
    real_path = Path(os.path.realpath(table))
    return real_path.with_name(f".{real_path.name}.digest")


def _is_unedited(table: Path) -> bool:
    digest_path = _get_digest_path(table)
    return digest_path.is_file() and hash_file(table).encode() in digest_path.read_bytes().split()


TABLE_OUTPUT = OutputType("an unedited table", _is_unedited)


def write_rows(
    out: StrPath, rows: ImageTable, extra_columns: Mapping[str, Any] | None = None
) -> None:
    """Write the non-empty columns of `rows`, then `extra_columns`, with paths relative to `out`.

    Args:
        out: The CSV file to write. It may replace only an unedited table.
        rows: The images and their labels.
        others: Further columns of the same length, by title.
    """
    columns = _get_non_empty_columns(out, rows) | dict(extra_columns or {})
    titles = list(columns)
    _write_with_digest(out, titles, encode_rows(titles, zip(*columns.values(), strict=True)))


def write_relabelled_rows(out: StrPath, rows: ImageTable, source: DataSet) -> None:
    """Write `rows` as `write_rows` does, followed by the other columns of the table `source`.

    Those keep their order, titles and cells, except that formulas are escaped. A title that the
    reader would interpret gains a prefix, as in `source_identity` and `source_split`.

    Args:
        out: The table to write.
        rows: Any rows of `source` in any order, with new identities. They are matched by path.
        source: The data that `rows` were read from. A directory has no other columns.
    """
    if source.layout != "table":
        write_rows(out, rows)
        return
    columns = _get_non_empty_columns(out, rows)
    header, source_paths, source_columns = read_raw_columns(source.root)
    rewritten_names = FIELD_BY_COLUMN.keys() - _REPLACED_COLUMNS
    rewritten = {i for name in rewritten_names for i in header.find_columns(name)}
    replaced = {i for name in _REPLACED_COLUMNS for i in header.find_columns(name)}
    copied_indices = [
        i
        for i, (title, cells) in enumerate(zip(header.titles, source_columns, strict=True))
        if i not in rewritten and (any(cells) or (title and i not in replaced))
    ]
    source_rows = _match_rows(rows.paths, resolve_paths(source.root, source_paths))
    standard_rows = encode_rows(list(columns), zip(*columns.values(), strict=True))
    _write_with_digest(
        out,
        _prefix_reserved_titles(list(columns), [header.titles[i] for i in copied_indices]),
        (
            [*standard_cells, *(escape_formula(source_columns[i][row]) for i in copied_indices)]
            for standard_cells, row in zip(standard_rows, source_rows, strict=True)
        ),
    )


def _get_non_empty_columns(out: StrPath, rows: ImageTable) -> dict[str, Any]:
    """Return the columns of `rows` that hold a value, by their titles in the table `out`."""
    columns: dict[str, Any] = {
        "path": _make_relative(rows.paths, Path(os.path.abspath(out)).parent)
    }
    for name, field in FIELD_BY_COLUMN.items():
        if name == "time" and any(rows.times):
            # The unit is stated only where the seconds would not be read back as seconds.
            title = "time" if infer_unit(list(filter(None, rows.times))) == "s" else "time_s"
            columns[title] = [Decimal(t) if _FRACTION.fullmatch(t) else t for t in rows.times]
        elif name != "path" and any(column := getattr(rows, field)):
            columns[name] = column
    return columns


def _match_rows(paths: np.ndarray, source_paths: Sequence[str]) -> list[int]:
    """Return the index in `source_paths` of each of `paths`; repeats are matched in order."""
    indices_by_path = defaultdict(list)
    for index in reversed(range(len(source_paths))):
        indices_by_path[source_paths[index]].append(index)
    return [indices_by_path[path].pop() for path in paths]


def _prefix_reserved_titles(standard_titles: list[str], other_titles: list[str]) -> list[str]:
    """Return all titles, with a prefix on each of `other_titles` that the reader interprets."""
    header = Header(1, ",", [*standard_titles, *other_titles])
    for name in (*FIELD_BY_COLUMN, *SPLIT_COLUMNS, "digest"):
        while clashes := [i for i in header.find_columns(name) if i >= len(standard_titles)]:
            header.titles[clashes[0]] = _SOURCE_PREFIX + header.titles[clashes[0]]
    return header.titles


def _write_with_digest(out: StrPath, titles: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Replace the table `out` with encoded `rows`, so that a crash leaves it replaceable."""
    digest_path = _get_digest_path(out)
    with lock_target(out):
        with TABLE_OUTPUT.write_atomically(out) as temporary:
            write_csv(temporary, titles, rows)
            digest = hash_file(temporary)
            # Until the rename is done, either version is an unedited table.
            previous = [hash_file(out)] if os.path.exists(out) else []
            write_text(digest_path, "\n".join([digest, *previous]))
        if previous:
            write_text(digest_path, digest)


def _make_relative(paths: np.ndarray, directory: Path) -> list[str]:
    """Return `paths` relative to `directory`; `..` starts from its real path."""
    prefix, real_path = os.path.join(directory, ""), os.path.realpath(directory)
    return [
        path[len(prefix) :] if path.startswith(prefix) else os.path.relpath(path, real_path)
        for path in paths
    ]
