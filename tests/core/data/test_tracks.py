"""Grouping of rows into tracks."""

import numpy as np

from greyreid.core.data.table import ImageTable
from greyreid.core.data.tracks import group_tracks


def test_row_with_no_time_joins_the_track_of_its_neighbours():
    times = ["", "0", "", "1", "90000", "90001", "", "5", ""]
    rows = ImageTable.from_columns(list("abcdefghi"), tracks=[*"7777777", "8", "9"], times=times)
    order, starts = group_tracks(rows)
    tracks = {"".join(sorted(paths)) for paths in np.split(rows.paths[order], starts[1:])}
    assert tracks == {"abcd", "efg", "h", "i"}
