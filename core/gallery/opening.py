"""Opens a store directory, an `.npz` file or `Embeddings` as a `Gallery`."""

import os

import numpy as np

from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.gallery.gallery import Gallery
from greyreid.core.gallery.rows import LABEL_COLUMNS
from greyreid.core.gallery.serialization import load_store
from greyreid.core.gallery.store import Store
from greyreid.core.runtime.files import StrPath

GalleryLike = Gallery | Embeddings | StrPath


def open_gallery(gallery: GalleryLike) -> Gallery:
    """Open an existing gallery, to search or change it many times.

    Args:
        gallery: A store directory, whose later changes are visible; an `.npz` file, which is read
            now and rewritten on each change; or `Embeddings`, which are read-only, and whose arrays
            must not be modified while the result is in use.

    Returns:
        The open gallery. A `Gallery` is returned unchanged.

    Raises:
        UserError: `gallery` is missing, corrupt or from a newer release.
    """
    if isinstance(gallery, Gallery):
        return gallery
    if isinstance(gallery, Embeddings):
        if gallery.search_cache.get("checksum") != (checksum := _compute_checksum(gallery)):
            opened = Gallery(load_store(gallery), is_read_only=True)
            gallery.search_cache.update(gallery=opened, checksum=checksum)
        return gallery.search_cache["gallery"]
    if os.path.isdir(gallery):
        return Gallery(Store.from_directory(gallery))
    return Gallery(load_store(Embeddings.load(gallery)), file=os.path.abspath(gallery))


def _compute_checksum(embeddings: Embeddings) -> list[object]:
    """Return a value that detects in-place edits of the arrays, at the cost of about one search."""
    projection = np.random.default_rng(0).random(embeddings.embedding_dim, np.float32)
    labels = (getattr(embeddings.labels, name).tolist() for name in LABEL_COLUMNS.values())
    return [np.vecdot(embeddings.features, projection).tobytes(), *labels]
