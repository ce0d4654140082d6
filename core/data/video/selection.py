"""Selects the boxes to crop: large enough, visible, and limited in number per track."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from greyreid.core.data.loading.pillow import Size
from greyreid.core.data.video.boxes.filters import MIN_VISIBILITY, OCCLUDED, UNKNOWN
from greyreid.core.data.video.boxes.reader import Boxes
from greyreid.core.runtime.errors import UserError

MIN_SIZE = (16, 32)  # width and height, in pixels
MIN_FRACTION_IN_FRAME = 0.5
MAX_BOXES_PER_FRAME = 2000  # occlusion is computed for every pair
CHUNK_SIZE = 2**16  # boxes

_GRID_SIZE = (8, 16)  # points across and down a box, at which occlusion is sampled


@dataclass(frozen=True)
class Selection:
    """The boxes to crop, ordered by frame and then by track."""

    frame_indices: list[int]
    track_ids: list[int]
    corners: list[list[int]]  # left, top, right, bottom, within the frame
    dropped_counts: dict[str, int]  # by the reason: outside, tiny, covered or thinned


def select_boxes(boxes: Boxes, frame_size: Size, per_track: int) -> Selection:
    """Return at most `per_track` boxes of each track that are large enough and in view."""
    limits = np.tile(frame_size[::-1], 2)
    is_usable = np.ones(len(boxes), bool)
    dropped_counts = dict.fromkeys(("outside", "tiny", "covered"), 0)
    for rows in _split_between_frames(boxes.frame_indices):
        corners = boxes.get_corners(rows)
        clipped_sizes = _get_sizes(corners.clip(0, limits))
        is_covered = boxes.occlusion[rows] == OCCLUDED
        if (is_unknown := boxes.occlusion[rows] == UNKNOWN).any():
            visibility = _estimate_visibility(corners, boxes.frame_indices[rows])
            is_covered |= is_unknown & (visibility < MIN_VISIBILITY)
        for reason, is_dropped in {
            "outside": clipped_sizes.prod(1) < MIN_FRACTION_IN_FRAME * _get_sizes(corners).prod(1),
            "tiny": (clipped_sizes < MIN_SIZE).any(1),
            "covered": is_covered,
        }.items():
            dropped_counts[reason] += int((is_usable[rows] & is_dropped).sum())
            is_usable[rows] &= ~is_dropped
    selected_rows = _subsample_tracks(boxes, is_usable, per_track)
    return Selection(
        boxes.frame_indices[selected_rows].tolist(),
        [boxes.track_ids[index] for index in boxes.track_indices[selected_rows]],
        boxes.get_corners(selected_rows).clip(0, limits).round().astype(int).tolist(),
        dropped_counts | {"thinned": int(is_usable.sum()) - len(selected_rows)},
    )


def _get_sizes(corners: np.ndarray) -> np.ndarray:
    return corners[:, 2:] - corners[:, :2]


def _split_between_frames(frame_indices: np.ndarray) -> Iterator[slice]:
    """Yield chunks of about `CHUNK_SIZE` rows that hold whole frames."""
    start = 0
    while start < len(frame_indices):
        last_frame = frame_indices[min(start + CHUNK_SIZE, len(frame_indices)) - 1]
        stop = int(frame_indices.searchsorted(last_frame, "right"))
        yield slice(start, stop)
        start = stop


def _split_runs(values: np.ndarray) -> Iterator[slice]:
    """Yield the slice of each run of equal `values`."""
    starts = np.flatnonzero(values[1:] != values[:-1]) + 1
    return map(slice, [0, *starts.tolist()], [*starts.tolist(), len(values)])


def _estimate_visibility(corners: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    """Return the fraction of each box that no nearer one covers. A lower bottom is nearer."""
    visibility = np.ones(len(corners))
    grid_x, grid_y = (
        corners[:, [axis]] + _get_sizes(corners)[:, [axis]] * (np.arange(count) + 0.5) / count
        for axis, count in enumerate(_GRID_SIZE)
    )
    for rows in _split_runs(frame_indices):
        if (box_count := rows.stop - rows.start) > MAX_BOXES_PER_FRAME:
            raise UserError(
                f"frame {frame_indices[rows.start] + 1:,} has {box_count:,} boxes; the limit is "
                f"{MAX_BOXES_PER_FRAME:,}"
            )
        if box_count == 1:
            continue
        left, top, right, bottom = corners[rows].T[:, None, :, None]  # each [1, others, 1]
        x, y = grid_x[rows, None], grid_y[rows, None]
        is_nearer = bottom > bottom.swapaxes(0, 1)
        in_columns, in_rows = (left < x) & (x < right), (top < y) & (y < bottom) & is_nearer
        cover_counts = in_rows.mT.astype(np.float32) @ in_columns.astype(np.float32)
        visibility[rows] = (cover_counts == 0).mean((1, 2))
    return visibility


def _subsample_tracks(boxes: Boxes, is_usable: np.ndarray, per_track: int) -> np.ndarray:
    """Return the rows to keep: each track's first and last usable box, and a sample between.

    Those between lie in frames whose numbers divide by high powers of two. Such frames are evenly
    spread, and tracks share them, so that few have to be decoded in full.
    """
    keep_mask = np.zeros(len(boxes), bool)
    order = np.argsort(boxes.track_indices, kind="stable")
    for run in _split_runs(boxes.track_indices[order]):
        rows = order[run][is_usable[order[run]]]
        if len(rows) <= per_track:
            keep_mask[rows] = True
            continue
        numbers = boxes.frame_indices[rows] + 1
        priorities = (numbers & -numbers).astype(np.float32)
        priorities[[0, -1]] = np.inf
        threshold = np.partition(priorities, -per_track)[-per_track]
        keep_mask[rows[priorities > threshold]] = True
        tied_rows = rows[priorities == threshold]
        count = per_track - (priorities > threshold).sum()
        keep_mask[tied_rows[((np.arange(count) + 0.5) * len(tied_rows) / count).astype(int)]] = True
    return np.flatnonzero(keep_mask)
