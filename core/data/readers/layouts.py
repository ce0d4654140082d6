"""Detects the layout of a dataset, and dispatches to its reader."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from greyreid.core.data.crops.records import require_finished
from greyreid.core.data.ground_truth import split_query_gallery
from greyreid.core.data.readers.csv_files import sniff_header
from greyreid.core.data.readers.directory_labels import infer_labels
from greyreid.core.data.readers.file_names import parse_file_name
from greyreid.core.data.readers.public_layouts import (
    Entries,
    LayoutReader,
    ReadResult,
    find_public_layout,
    separate_reused_identities,
)
from greyreid.core.data.readers.tables import read_table
from greyreid.core.data.readers.traversal import (
    contains_images,
    is_image,
    list_entries,
    list_images,
    list_subdirectories,
    reject_video,
    require_images,
)
from greyreid.core.data.table import SPLITS, TEST_SPLITS, DataSet, ImageTable
from greyreid.core.runtime.errors import UserError, format_item_list
from greyreid.core.runtime.outputs import OUTPUT_MARKER_FILE

_TABLE_SUFFIXES = (".csv", ".tsv")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls")
_MAX_SEARCH_DEPTH = 3  # reaches CUHK03-NP's `detected` from the dataset's parent directory
_MAX_CANDIDATE_DIRECTORIES = 64  # a level with more holds identities, not datasets


def read_layout(source: Path, ignored_columns: Collection[str] = ()) -> DataSet:
    """Index the absolute path `source`, junk included. A CSV file loses its `ignored_columns`."""
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist")
    require_finished(source)
    if source.is_dir():
        return _read_directory(source, ignored_columns)
    if not is_image(source.name):
        reject_video(source)
        return read_table(source, ignored_columns)
    labels = infer_labels(source.parent, {source.parent: [str(source)]})
    return DataSet(
        source, "image", labels.rows, is_presplit=False, interpretation=(labels.description,)
    )


def _read_directory(directory: Path, ignored_columns: Collection[str]) -> DataSet:
    """Search breadth-first for exactly one dataset. With none, infer labels from the paths."""
    level = [directory]
    for _ in range(_MAX_SEARCH_DEPTH):
        readers: dict[Path, LayoutReader] = {}
        for candidate in level:
            readers |= _find_readers(candidate, ignored_columns)
        if len(readers) > 1:
            raise _make_ambiguity_error(directory, readers)
        if readers:
            (reader,) = readers.values()
            data, used_paths = reader()
            if data.layout == "table":
                _require_complete_table(directory, data)
                return data
            unused_warnings = _check_unused_paths(directory, data.root, used_paths)
            return replace(data, warnings=(*data.warnings, *unused_warnings))
        level = [child for parent in level for child in list_subdirectories(parent)]
        if len(level) > _MAX_CANDIDATE_DIRECTORIES:
            break
    return _read_unsplit_directory(directory)


def _find_readers(directory: Path, ignored_columns: Collection[str]) -> dict[Path, LayoutReader]:
    """Return a reader for each dataset that `directory`'s entries define, by its root."""
    entries = {entry.name.lower(): Path(entry.path) for entry in list_entries(directory)}
    if reader := find_public_layout(directory, entries):
        return {directory: reader}
    if table_paths := list(filter(_is_label_table, entries.values())):
        return {path: partial(_read_table_file, path, ignored_columns) for path in table_paths}
    split_paths = [entries[name] for name in SPLITS if name in entries]
    # An output of `embed` is often named gallery too.
    if any(
        os.path.isdir(path) and not os.path.exists(path / OUTPUT_MARKER_FILE)
        for path in split_paths
    ):
        return {directory: partial(_read_split_directories, directory, entries)}
    return {}


def _is_label_table(path: Path) -> bool:
    """Return whether `path` is a CSV file with paths, and identities, cameras or tracks."""
    if path.suffix.lower() not in _TABLE_SUFFIXES or not os.path.isfile(path):
        return False
    header = sniff_header(path, "path")
    return header is not None and any(map(header.find_columns, ("identity", "camera", "track")))


def _read_table_file(path: Path, ignored_columns: Collection[str]) -> ReadResult:
    return read_table(path, ignored_columns), ()


def _read_unsplit_directory(directory: Path) -> DataSet:
    labels = infer_labels(directory, {directory: require_images(directory)})
    phrases = [labels.description]
    suffixes = _TABLE_SUFFIXES + _SPREADSHEET_SUFFIXES
    names = (entry.name for entry in list_entries(directory))
    if table_names := [name for name in names if name.lower().endswith(suffixes)]:
        phrases.append(f"ignored tables: {', '.join(table_names[:5])}")
    return DataSet(
        directory,
        "folders",
        labels.rows,
        is_presplit=False,
        interpretation=tuple(phrases),
        warnings=labels.warnings,
    )


def _read_split_directories(root: Path, entries: Entries) -> ReadResult:
    """Read the subdirectories train, query and gallery. A test directory can be the gallery."""
    directories = {
        name: entries[name]
        for name in (*SPLITS, *TEST_SPLITS)
        if os.path.isdir(entries.get(name, ""))
    }
    test_name = next((name for name in TEST_SPLITS if name in directories), "")
    gallery_name = "gallery" if "gallery" in directories else test_name
    split_directories = [directories.get(name) for name in ("train", "query", gallery_name)]
    images = {directory: list_images(directory) for directory in split_directories if directory}
    labels = infer_labels(root, images)
    ends = np.cumsum([len(images[path]) if path else 0 for path in split_directories])
    train, query, gallery = (labels.rows[rows] for rows in np.split(np.arange(ends[-1]), ends[:-1]))
    phrases = [f"the splits are {', '.join(path.name for path in images)}", labels.description]
    if test_name and not {"query", "gallery"} & directories.keys() and all(gallery.identities):
        query, gallery = split_query_gallery(gallery)
        phrases.append(f"queries are selected from {directories[test_name].name}")
    data = DataSet(
        root,
        "folders",
        train,
        query,
        gallery,
        interpretation=tuple(phrases),
        warnings=labels.warnings,
    )
    if all(parse_file_name(path)[0] for path in labels.rows.paths):
        data = separate_reused_identities(data)
    return data, list(images)


def _require_complete_table(directory: Path, data: DataSet) -> None:
    """Raise `UserError` unless `data`, a table detected in `directory`, lists all its images."""
    listed_paths = ImageTable.concat_rows(data.splits.values()).paths
    unlisted_paths = set(list_images(directory)).difference(listed_paths)
    if unlisted_paths:  # the table may reach the same files through symbolic links
        real_paths = set(map(os.path.realpath, listed_paths))
        unlisted_paths = {p for p in unlisted_paths if os.path.realpath(p) not in real_paths}
    if unlisted_paths:
        alternative = (
            f"the directory itself, which has {len(unlisted_paths):,} more images, such as "
            f"{min(unlisted_paths)}; to use it, move the table out of it"
        )
        raise _make_ambiguity_error(directory, [data.root, alternative])


def _make_ambiguity_error(directory: Path, alternatives: Collection[object]) -> UserError:
    heading = f"{directory} can be read in several ways; pass one of these as the data:"
    return UserError(format_item_list(heading, alternatives))


def _check_unused_paths(directory: Path, root: Path, used_paths: Collection[Path]) -> list[str]:
    """Return a warning for the images and tables from `directory` down to `root` in no split."""
    ancestors = [path for path in (root, *root.parents) if path.is_relative_to(directory)]
    paths = (Path(entry.path) for ancestor in ancestors for entry in list_entries(ancestor))
    unused_paths = [
        path
        for path in paths
        if path not in used_paths
        and path not in ancestors
        and (contains_images(path) or _is_label_table(path))
    ]
    if not unused_paths:
        return []
    return [format_item_list("these paths belong to no split, and are ignored:", unused_paths)]
