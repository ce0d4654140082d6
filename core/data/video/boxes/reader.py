"""Reads a tracker's output in any format as `Boxes`, and states how it was read."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from greyreid.core.data.loading.pillow import Size
from greyreid.core.data.video.boxes import filters
from greyreid.core.data.video.boxes.columns import (
    BOX_FORMATS,
    CORNER_ROLES,
    SIZE_ROLES,
    get_geometry,
)
from greyreid.core.data.video.boxes.cvat_xml import open_cvat_xml
from greyreid.core.data.video.boxes.frame_files import open_frame_files
from greyreid.core.data.video.boxes.numbering import infer_numbering
from greyreid.core.data.video.boxes.sources import BoxSource
from greyreid.core.data.video.boxes.table import MAX_MAGNITUDE, BoxTable, read_table
from greyreid.core.data.video.boxes.text_file import open_text_file
from greyreid.core.data.video.frames import FrameSource
from greyreid.core.runtime.errors import UserError

MIN_DUPLICATE_IOU = 0.5
# Where Ultralytics' run, CVAT's export and a MOT17 sequence keep their boxes.
_NESTED_PATHS = ("labels", "gt/gt.txt", "annotations.xml")


@dataclass(frozen=True)
class BoxOptions:
    """The options of `crop_tracks` that determine how boxes are read. None infers the value."""

    camera: str = ""
    box_format: str | None = None
    first_frame: int | None = None
    frame_stride: int | None = None
    class_name: str | None = None

    def __post_init__(self) -> None:
        if self.box_format not in (None, *BOX_FORMATS):
            raise UserError(
                f"--box-format must be one of {', '.join(BOX_FORMATS)}, not {self.box_format!r}"
            )
        for option, value, minimum in [
            ("--first-frame", self.first_frame, 0),
            ("--frame-stride", self.frame_stride, 1),
        ]:
            if value is not None and not minimum <= value < MAX_MAGNITUDE:
                raise UserError(f"{option} must be {minimum} to {MAX_MAGNITUDE - 1:,}, not {value}")


@dataclass(frozen=True)
class Boxes:
    """The boxes of one class and camera, ordered by frame and then by track. Arrays are [N]."""

    frame_indices: np.ndarray
    track_indices: np.ndarray  # into `track_ids`
    edges: list[np.ndarray]  # left, top, right and bottom, in pixels
    occlusion: np.ndarray  # see `filters.get_occlusion`
    track_ids: list[int]  # ascending
    frame_count: int  # of the video, up to the last that the tracker is known to have seen
    skipped_row_counts: dict[str, int]  # by the reason
    description: str  # of how the file was read

    def __len__(self) -> int:
        return len(self.frame_indices)

    def get_corners(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return float64 [len(rows), 4]: left, top, right, bottom."""
        return np.stack([edge[rows] for edge in self.edges], axis=1, dtype=float)


def read_boxes(path: Path, frames: FrameSource, options: BoxOptions) -> Boxes:
    """Return the boxes in `path` for the video `frames`. Reject a file that is ambiguous."""
    source = _open_source(path, frames, options.box_format)
    table = read_table(source)
    columns = table.columns
    _convert_to_pixels(table, source, frames.size)
    if not source.has_header:
        _require_sizes(table, source)
    roles = [role for role in source.columns if role in ("frame", "track", "camera")]
    phrases = [f"columns {', '.join([*roles, *(get_geometry(source.columns) or ())])}"]

    keep_mask, skipped_row_counts = np.ones(len(table), bool), {}

    def skip_rows(mask: np.ndarray, reason: str) -> None:
        if row_count := np.count_nonzero(mask & keep_mask):
            skipped_row_counts[reason] = int(row_count)
        keep_mask[mask] = False

    if "camera" in columns:
        is_camera, camera_name = filters.select_camera(table, source, options.camera)
        skip_rows(~is_camera, "of other cameras")
        phrases.append(f"camera {camera_name}")
    numbering = infer_numbering(
        columns["frame"][keep_mask], source, frames, options.first_frame, options.frame_stride
    )
    last_number = max(int(columns["frame"][keep_mask].max()), source.last_frame)
    phrases.append(numbering.format_description())
    skip_rows(np.array([i < 0 for i in table.track_ids])[columns["track"]], "with no track")
    if not keep_mask.any():
        raise UserError(f"{source.path} has only detections with no track; pass a tracker's output")
    skip_rows(filters.find_ignored_rows(table), "marked as ignored")
    if not keep_mask.any():
        raise UserError(f"{source.path} has no box that is tracked and not marked as ignored")
    if "class" in columns:
        is_class, class_name = filters.select_class(table, source, keep_mask, options.class_name)
        skip_rows(~is_class, "of other classes")
        if class_name not in ("", "-1"):
            phrases.append(f"class {class_name} is kept")
    elif options.class_name:
        raise UserError(f"{source.path} has no class column; omit --class")

    columns["occlusion"] = filters.get_occlusion(table)
    for role in columns.keys() - {"frame", "track", "occlusion", *CORNER_ROLES}:
        del columns[role]
    _take_rows(columns, keep_mask)
    track_ids = _sort_rows(table)
    keep_mask = np.ones(len(table), bool)
    skip_rows(_find_duplicates(table, source, track_ids), "duplicated")
    _take_rows(columns, keep_mask)

    counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped_row_counts.items())
    phrases.append(f"{len(table):,} boxes; rows dropped: {counts or 'none'}")
    return Boxes(
        numbering.get_indices(columns["frame"]),
        columns["track"],
        [columns[role] for role in CORNER_ROLES],
        columns["occlusion"],
        track_ids,
        numbering.get_indices(last_number) + 1,
        skipped_row_counts,
        f"Read {source.path} ({source.box_format}): {'; '.join(phrases)}.",
    )


def _open_source(path: Path, frames: FrameSource, box_format: str | None) -> BoxSource:
    path = next((path / name for name in _NESTED_PATHS if os.path.exists(path / name)), path)
    if os.path.isdir(path):
        return open_frame_files(path, None, box_format, frames)
    if not os.path.lexists(path) and glob.glob(f"{glob.escape(str(path))}_[0-9]*.txt"):
        return open_frame_files(path.parent, path.name, box_format, frames)
    if path.suffix.lower() == ".xml":
        return open_cvat_xml(path)
    return open_text_file(path, box_format)


def _convert_to_pixels(table: BoxTable, source: BoxSource, frame_size: Size) -> None:
    """Scale coordinates that are fractions of the frame, in place."""
    left, top, right, bottom = (table.columns[role] for role in CORNER_ROLES)
    if max((right - left).max(), (bottom - top).max()) > 1.5:
        return
    if get_geometry(source.columns) == SIZE_ROLES:
        raise UserError(
            f"{source.path} has boxes as fractions of the frame, where x and y may be a corner "
            "or the centre; use pixels, or add a header with frame, track, cx, cy, w, h"
        )
    for role, length in zip(CORNER_ROLES, frame_size[::-1] * 2, strict=True):
        table.columns[role] = table.columns[role] * length


def _require_sizes(table: BoxTable, source: BoxSource) -> None:
    """Reject unnamed columns that were read as width and height, but may be a second corner."""
    step = len(table) // 100_000 + 1
    corners = np.stack([table.columns[role][::step] for role in CORNER_ROLES], axis=1)
    origins, sizes = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if (sizes > origins).all(1).mean() < 0.99:
        return
    # A second corner moves with the first. Near the origin, both interpretations nearly agree.
    moves_with_origin = (sizes - origins).var(0).sum() < sizes.var(0).sum()
    if moves_with_origin or np.median(_compute_iou(corners, np.hstack([origins, sizes]))) < 0.5:
        raise UserError(
            f"in {source.path} the fifth and sixth columns exceed the third and fourth, so they "
            "may be right and bottom; pass --box-format xyxy if so, or --box-format mot if they "
            "are width and height"
        )


def _take_rows(columns: dict[str, np.ndarray], rows: np.ndarray) -> None:
    """Index `columns` in place. One at a time, only one column is ever held twice."""
    for role in columns:
        columns[role] = columns[role][rows]


def _sort_rows(table: BoxTable) -> list[int]:
    """Sort `table` by frame and track in place. Return the ids, in the new order."""
    columns, track_ids = table.columns, sorted(table.track_ids)
    ranks = {track_id: rank for rank, track_id in enumerate(track_ids)}
    columns["track"] = np.array([ranks[i] for i in table.track_ids], np.int32)[columns["track"]]
    for role in ("track", "frame"):  # `lexsort` takes more memory
        _take_rows(columns, np.argsort(columns[role], kind="stable"))
    return track_ids


def _find_duplicates(table: BoxTable, source: BoxSource, track_ids: list[int]) -> np.ndarray:
    """Return a mask of the sorted rows that repeat the row before. Reject a contradiction."""
    frames, tracks = table.columns["frame"], table.columns["track"]
    is_duplicate = np.append(False, (frames[1:] == frames[:-1]) & (tracks[1:] == tracks[:-1]))
    for rows in np.array_split(np.flatnonzero(is_duplicate), len(table) // 2**20 + 1):
        first, second = (
            np.stack([table.columns[role][indices] for role in CORNER_ROLES], axis=1)
            for indices in (rows - 1, rows)
        )
        is_distinct = (first != second).any(1) & (_compute_iou(first, second) < MIN_DUPLICATE_IOU)
        if is_distinct.any():
            row = rows[is_distinct][0]
            raise UserError(
                f"in {source.path}, track {track_ids[tracks[row]]} has two different boxes in "
                f"frame {frames[row]}. If the file joins several videos or runs of the tracker, "
                "split it; if its columns are in another order, pass --box-format or add a header"
            )
    return is_duplicate


def _compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union [N] of two sets of corners [N, 4]."""
    overlap = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    intersection = overlap.clip(0).prod(1)
    areas = sum((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (first, second))
    return intersection / np.maximum(areas - intersection, 1e-9)
