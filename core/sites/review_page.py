"""The HTML page on which a user reviews the result of `link`."""

from pathlib import Path

import numpy as np

from greyreid.core.data.table import group_rows_by_code
from greyreid.core.report.pages import Tile, write_page
from greyreid.core.runtime.files import StrPath
from greyreid.core.sites.linking import Links
from greyreid.core.sites.tracks import TrackedImages

# These limit the page to a size that a browser can open.
_MAX_IDENTITIES, _MAX_TRACKS_PER_IDENTITY, _MAX_UNLINKED_TRACKS = 500, 24, 200


def write_review_page(site: TrackedImages, links: Links, names: np.ndarray, out: StrPath) -> None:
    """Write the `links` of `site` to `out`, lowest score first. `names` is indexed by label."""
    middle_rows = site.rows[site.select_rows(1)]  # one image per track
    tracks_by_label = group_rows_by_code(links.labels)
    min_scores = np.full(len(names), np.inf)
    np.minimum.at(min_scores, links.labels, links.scores)

    def make_tile(track: int) -> Tile:
        path = middle_rows.paths[track]
        track_name = middle_rows.tracks[track] or Path(path).name
        lines = middle_rows.cameras[track], track_name, middle_rows.times[track]
        return Tile(path, "\n".join(filter(None, lines)))

    def describe_identity(label: int) -> dict[str, object]:
        tracks = tracks_by_label[label]
        tracks = tracks[np.argsort(links.scores[tracks], kind="stable")]
        return {
            "name": names[label],
            "min_score": min_scores[label],
            "tracks": list(map(make_tile, tracks[:_MAX_TRACKS_PER_IDENTITY])),
            "omitted_count": max(0, len(tracks) - _MAX_TRACKS_PER_IDENTITY),
        }

    linked_labels = np.argsort(min_scores, kind="stable")[: np.isfinite(min_scores).sum()]
    unlinked_tracks = np.flatnonzero(~links.is_linked)
    write_page(
        out,
        "review.html",
        title="Identities across tracks",
        track_count=len(site.tracks),
        threshold=links.threshold,
        estimated_precision=links.estimated_precision,
        linked_count=len(linked_labels),
        identities=list(map(describe_identity, linked_labels[:_MAX_IDENTITIES])),
        unlinked_count=len(unlinked_tracks),
        unlinked_tracks=list(map(make_tile, unlinked_tracks[:_MAX_UNLINKED_TRACKS])),
    )
