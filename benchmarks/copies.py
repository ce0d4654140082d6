"""Recall and false matches of the perceptual hash in a model's provenance.

python -m benchmarks.copies DATA

DATA needs identities. Its training split, or else the first half of its identities, takes the role
of a model's training images. All other images are matched against those.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from greyreid.core.data.hashes import add_content_hashes
from greyreid.core.data.loading.pillow import open_image
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import ImageTable, encode_labels

_SAMPLE_SIZE = 500
# The scale, or a (width, height), and the JPEG quality, or None for PNG.
_COPY_SETTINGS: list[tuple[float | tuple[int, int], int | None]] = [
    (1, 95),
    (1, 50),
    (0.5, None),
    (0.5, 75),
    (0.5, 50),
    (2, 75),
    ((128, 256), 75),
]


def write_copies(
    paths: np.ndarray, directory: str, size: float | tuple[int, int], quality: int | None
) -> ImageTable:
    """Write a resized and re-encoded copy of each of `paths`, and return the copies."""
    copies = [str(Path(directory, f"{i}.{'jpg' if quality else 'png'}")) for i in range(len(paths))]
    for path, copy_path in zip(paths, copies, strict=True):
        image = open_image(path)
        new_size = size if isinstance(size, tuple) else [round(size * side) for side in image.size]
        image.resize(new_size).save(copy_path, quality=quality)
    return ImageTable.from_columns(copies)


def main(source: str) -> None:
    data = read_data(source).map_splits(add_content_hashes)
    training, held_out = data.train, ImageTable.concat_rows([data.query, data.gallery])
    if not len(held_out):
        (labels,) = encode_labels(training.identities)
        is_training = labels <= labels.max() // 2
        training, held_out = training[is_training], training[~is_training]
    provenance = Provenance.from_tables(training)
    is_exact = provenance.drop_perceptual_hashes().get_seen_mask(held_out)
    is_similar = provenance.get_seen_mask(held_out) & ~is_exact
    print(
        f"of {len(held_out):,} other images, {is_exact.sum()} equal one of {len(training):,} "
        f"training images, and {is_similar.sum()} more match by the perceptual hash"
    )
    sample = np.random.default_rng(0).permutation(training.paths)[:_SAMPLE_SIZE]
    for size, quality in _COPY_SETTINGS:
        with tempfile.TemporaryDirectory() as directory:
            copies = add_content_hashes(write_copies(sample, directory, size, quality))
        recall = provenance.get_seen_mask(copies).mean()
        print(f"size {size}, quality {quality}: recall {recall:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
