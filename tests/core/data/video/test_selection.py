"""Boxes are dropped if tiny, outside or occluded, and long tracks are subsampled."""

import numpy as np

from greyreid.core.data.video.selection import select_boxes
from tests.core.data.video.boxes.formats import (
    FRAME_COUNT,
    PEDESTRIANS,
    VIDEO,
    read_file,
    write_box_rows,
)


def test_binary_visibility_drops_the_occluded_track(tmp_path):
    rows = [box.to_mot_row(1, 1, float(box.track == 1)) for box in PEDESTRIANS]
    selection = select_boxes(
        read_file(write_box_rows(tmp_path / "b.txt", rows)), VIDEO.size, FRAME_COUNT
    )
    assert selection.track_ids == [1] * FRAME_COUNT
    assert selection.dropped_counts["covered"] == FRAME_COUNT


def test_long_tracks_are_thinned_evenly_and_keep_their_ends(tmp_path):
    tracks = {1: range(3, 1000), 2: range(501, 506), 3: range(1, 999, 2)}
    rows = [[frame, t, 40 * t, 4, 30, 60] for t, frames in tracks.items() for frame in frames]
    selection = select_boxes(read_file(write_box_rows(tmp_path / "b.txt", rows)), VIDEO.size, 16)
    for track, frames in tracks.items():
        selected_frames = np.add(selection.frame_indices, 1)[np.equal(selection.track_ids, track)]
        assert (len(selected_frames), selected_frames[0], selected_frames[-1]) == (
            min(16, len(frames)),
            frames[0],
            frames[-1],
        )
        assert np.diff(selected_frames).max() <= 130
    assert selection.dropped_counts["thinned"] == len(rows) - len(selection.corners)


def test_tiny_outside_and_covered_boxes_are_dropped(tmp_path):
    rows = [
        [1, 1, 10, 10, 10, 20],  # tiny
        [1, 2, -30, 100, 40, 80],  # a quarter inside
        [1, 3, -10, 300, 40, 80],  # three quarters inside
        [1, 4, 200, 100, 40, 80],  # a third behind each of the next two
        [1, 5, 174, 102, 40, 80],
        [1, 6, 226, 102, 40, 80],
        [1, 7, 400, 100, 40, 80],  # a third behind the next
        [1, 8, 426, 102, 40, 80],
        [1, 9, 500, 100, 0, 0],
    ]
    selection = select_boxes(read_file(write_box_rows(tmp_path / "b.txt", rows)), (480, 640), 16)
    assert selection.track_ids == [3, 5, 6, 7, 8] and selection.corners[0] == [0, 300, 30, 380]
    assert selection.dropped_counts == {"outside": 1, "tiny": 2, "covered": 1, "thinned": 0}
