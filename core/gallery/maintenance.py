"""`gallery list` and `gallery remove`. Neither needs a model."""

from typing import Any

from greyreid.core.gallery.filters import Time
from greyreid.core.gallery.gallery import Gallery
from greyreid.core.gallery.lookup import count_identities, summarize_cameras
from greyreid.core.gallery.missing import find_missing_slots
from greyreid.core.gallery.opening import GalleryLike, open_gallery
from greyreid.core.gallery.removal import remove_rows
from greyreid.core.gallery.selection import RemovalConditions
from greyreid.core.runtime.files import StrPath


def list_gallery(gallery: GalleryLike) -> dict[str, Any]:
    """Summarise the contents of a gallery.

    Args:
        gallery: A `Gallery`, a store directory, an `.npz` file or `Embeddings`.

    Returns:
        The counts `images`, `identities`, `tracks`, `cameras` and `missing` (files that no longer
        exist); `by_camera`, with each camera's counts and first and last time; the embedding
        dimension `width`; the model's `fingerprint`; and `unfinished` and `unfinished_sources`.
    """
    with open_gallery(gallery).read_snapshot() as store:
        cameras, identity_count = summarize_cameras(store), count_identities(store)
        markers = store.get_unfinished_sources()
    return {
        "images": sum(camera["images"] for camera in cameras.values()),
        "identities": identity_count,
        "tracks": sum(camera["tracks"] for camera in cameras.values()),
        "cameras": len(cameras.keys() - {""}),
        "missing": len(find_missing_slots(store)),
        "by_camera": cameras,
        "width": store.embedding_dim,
        "fingerprint": store.fingerprint,
        "unfinished": bool(markers),
        "unfinished_sources": [marker.path for marker in markers],
    }


def remove_from_gallery(
    gallery: Gallery | StrPath,
    *,
    identity: str | None = None,
    camera: str | None = None,
    track: str | None = None,
    source: StrPath | None = None,
    directory: StrPath | None = None,
    since: Time | None = None,
    until: Time | None = None,
    before: Time | None = None,
    missing: bool = False,
    exact: bool = False,
    all_matches: bool = False,
    dry_run: bool = False,
    delete_crops: bool = False,
) -> int:
    """Remove the rows that meet all the conditions that are set.

    Neither their labels nor their features are left in the gallery's files.

    Args:
        gallery: A `Gallery`, a store directory or an `.npz` file.
        identity, camera, track: Labels of the rows.
        source: The table, directory or image that `embed` read them from, or the `source` that
            was passed to `Gallery.add_features` or `Gallery.add_images`.
        directory: A directory that holds their files, at any depth.
        since, until: Inclusive bounds of their times.
        before: An exclusive upper bound. Each bound is a time, or an age such as "30d".
        missing: Only the rows whose files no longer exist.
        exact: Match only the exact spelling of a label: "Ana", but not "ana".
        all_matches: Remove every candidate where the labels are ambiguous.
        dry_run: Count the rows, and change nothing.
        delete_crops: Also delete those of their files that `data crop` wrote.

    Returns:
        The number of rows that were removed, or with `dry_run` would be.

    Raises:
        UserError: The conditions are ambiguous, or no row has the labels. Nothing was removed.
    """
    labels_and_paths = identity, camera, track, source, directory
    conditions = RemovalConditions(
        *labels_and_paths, since, until, before, missing, exact, all_matches
    )
    return len(remove_rows(gallery, conditions, dry_run, delete_crops).rows)
