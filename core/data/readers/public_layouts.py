"""Readers for the public benchmarks, whose labels are in file names or list files."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from greyreid.core.data.ground_truth import split_query_gallery
from greyreid.core.data.readers.csv_files import read_columns
from greyreid.core.data.readers.file_names import parse_file_name
from greyreid.core.data.readers.traversal import is_image, list_images
from greyreid.core.data.table import DISTRACTOR, JUNK, DataSet, ImageTable
from greyreid.core.runtime.errors import UserError

Entries = dict[str, Path]  # the entries of a directory, by lower-case name
ReadResult = tuple[DataSet, Collection[Path]]  # a dataset, and the entries that belong to it
LayoutReader = Callable[[], ReadResult]

# Layouts with names like 0001_c1…, and their directories for training, query and gallery.
_MARKET_LAYOUTS = {
    "Market-1501": ("bounding_box_train", "query", "bounding_box_test"),  # also Duke and CUHK03-NP
    "VeRi-776": ("image_train", "image_query", "image_test"),
}
_MARKET_EXTRAS = ("gt_bbox", "gt_query")  # part of the download, and of no split
_MARS_DIRECTORIES = ("bbox_train", "bbox_test")
_MARS_NAME = re.compile(r"((\d{4}|00-1)C(\d)T\d{4})F\d+\.\w+", re.ASCII)  # track, identity, camera
_CUHK01_NAME = re.compile(r"\d{4}00[1-4]\.png", re.ASCII)  # the identity, then the image's number


def find_public_layout(root: Path, entries: Entries) -> LayoutReader | None:
    """Return a function that reads `root`, if its `entries` are those of a public dataset."""
    for layout, names in _MARKET_LAYOUTS.items():
        if names[0] in entries or names[2] in entries:
            return partial(_read_market_layout, root, layout, entries)
    if "list_train.txt" in entries or "list_query.txt" in entries:
        return partial(_read_msmt, root, entries)
    if any(_is_mars_directory(entries[name]) for name in _MARS_DIRECTORIES if name in entries):
        return partial(_read_mars, root, entries)
    if root.name.lower() == "campus":
        images = {name: path for name, path in entries.items() if is_image(name)}
        if images and all(map(_CUHK01_NAME.fullmatch, images)):
            return partial(_read_cuhk01, root, images)
    return None


def _read_market_layout(root: Path, layout: str, entries: Entries) -> ReadResult:
    """Read one of `_MARKET_LAYOUTS`, whose file names have the identity and the camera."""

    def read_directories(*names: str) -> ImageTable:
        paths = [path for name in names if name in entries for path in list_images(entries[name])]
        return _parse_required_names(paths)

    train_name, query_name, *gallery_names = _MARKET_LAYOUTS[layout]
    if layout == "Market-1501":
        gallery_names.append("images")  # its optional 500,000 distractors
    data = DataSet(
        root,
        layout,
        read_directories(train_name),
        read_directories(query_name),
        read_directories(*gallery_names),
        interpretation=("identities and cameras are from the file names",),
    )
    used_names = (train_name, query_name, *gallery_names, *_MARKET_EXTRAS)
    used_paths = [entries[name] for name in used_names if name in entries]
    return separate_reused_identities(data), used_paths


def _parse_required_names(paths: list[str]) -> ImageTable:
    """Return a table of `paths`, or raise `UserError` if a file name contains no labels."""
    identities, cameras = np.array(list(map(parse_file_name, paths)), object).reshape(-1, 2).T
    if len(invalid_rows := np.flatnonzero(identities == "")):
        raise UserError(
            f"{paths[invalid_rows[0]]} is not named like 0001_c1…, which gives the identity and "
            "the camera; rename it, or move it out of the dataset"
        )
    return ImageTable.from_columns(paths, identities=identities, cameras=cameras)


def separate_reused_identities(data: DataSet) -> DataSet:
    """Prefix with `train-` each training label of `data` that means another identity in test.

    Copies of MSMT17 number both splits from 0. In other data, a test identity 0 that has no query
    is the distractor label.
    """
    train_identities = set(data.train.identities) - {JUNK}
    test_identities = {*data.query.identities, *data.gallery.identities} - {JUNK}
    if _is_numbered_from_zero(train_identities) and _is_numbered_from_zero(test_identities):
        reused = train_identities
        warning = (
            "training and test identities are both numbered from 0, so equal numbers are treated "
            "as different identities"
        )
        data = replace(data, warnings=(*data.warnings, warning))
    else:
        reused = {DISTRACTOR} & (test_identities - set(data.query.identities))
    train = data.train
    identities = np.where(
        train.get_identity_mask(reused), "train-" + train.identities, train.identities
    )
    return replace(data, train=replace(train, identities=identities))


def _is_numbered_from_zero(identities: set[str]) -> bool:
    return bool(identities) and identities == {f"{n:04}" for n in range(len(identities))}


def _read_msmt(root: Path, entries: Entries) -> ReadResult:
    """Read MSMT17, version 1 or 2. Its validation list is added to the training split."""
    directories = {
        subset: entries.get(f"mask_{subset}_v2", entries.get(subset, root / subset))
        for subset in ("train", "test")
    }

    def read_list(name: str, subset: str) -> ImageTable:
        list_path = entries.get(f"list_{name}.txt")
        if list_path is None or not list_path.stat().st_size:
            return ImageTable.from_columns()
        table = read_columns(list_path, "path", ["identity"])
        files = table.columns["path"]
        identities = table.columns.get("identity", [""] * table.row_count)
        cameras = []
        for row, (file, identity) in enumerate(zip(files, identities, strict=True)):
            match = re.match(r"\d+_\d+_(\d{1,9})_", os.path.basename(file))
            if not (match and re.fullmatch(r"\d{1,9}", identity)):
                raise table.make_error(row, "expected an MSMT17 file name and a numeric identity")
            cameras.append(str(int(match[1])))
        return ImageTable.from_columns(
            [f"{directories[subset]}/{file}" for file in files],
            # Both subsets number their identities from 0, but are disjoint.
            identities=[f"{subset}-{int(identity):04}" for identity in identities],
            cameras=cameras,
        )

    train = ImageTable.concat_rows([read_list("train", "train"), read_list("val", "train")])
    query, gallery = read_list("query", "test"), read_list("gallery", "test")
    phrases = ("identities are from the list files, and cameras from the file names",)
    data = DataSet(root, "MSMT17", train, query, gallery, interpretation=phrases)
    return data, list(directories.values())


def _is_mars_directory(directory: Path) -> bool:
    example = next(directory.glob("*/[!.]*.jpg"), None)
    return bool(example and _MARS_NAME.fullmatch(example.name))


def _read_mars(root: Path, entries: Entries) -> ReadResult:
    """Read MARS image by image. Its official protocol, in `info/`, scores whole tracks."""

    def read_split(name: str) -> ImageTable:
        paths = list_images(entries[name]) if name in entries else []
        labels = []
        for path in paths:
            if not (match := _MARS_NAME.fullmatch(os.path.basename(path))):
                raise UserError(
                    f"{path} is not named like 0001C1T0001F001.jpg; move it out of the dataset"
                )
            labels.append(match.groups())
        tracks, identities, cameras = np.array(labels, object).reshape(-1, 3).T
        identities = np.where(identities == "00-1", JUNK, identities)
        return ImageTable.from_columns(paths, identities=identities, cameras=cameras, tracks=tracks)

    train, test = map(read_split, _MARS_DIRECTORIES)
    is_distractor = test.get_identity_mask([DISTRACTOR, JUNK])
    query, gallery = split_query_gallery(test[~is_distractor])
    gallery = ImageTable.concat_rows([gallery, test[is_distractor]])
    phrases = ("labels are from the file names", "queries are selected from bbox_test")
    used_paths = [entries[name] for name in _MARS_DIRECTORIES if name in entries]
    return DataSet(root, "MARS", train, query, gallery, interpretation=phrases), used_paths


def _read_cuhk01(root: Path, entries: Entries) -> ReadResult:
    """Images 1 and 2 of each identity are from one camera, and 3 and 4 from the other."""
    rows = ImageTable.from_columns(
        list(map(str, entries.values())),
        identities=[name[:4] for name in entries],
        cameras=["1" if name[6] in "12" else "2" for name in entries],
    )
    phrases = ("identities and cameras are from the file names",)
    return DataSet(root, "CUHK01", rows, is_presplit=False, interpretation=phrases), set(
        entries.values()
    )
