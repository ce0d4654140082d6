"""Recompressed and resized copies match their original, and nothing else does."""

import io

import numpy as np
import pytest
from PIL import Image

from greyreid.core.data.perceptual_hash import (
    HASH_BYTES,
    compute_perceptual_hash,
    find_similar_hashes,
)
from greyreid.core.data.synthetic.drawing import Appearance, Camera, render_pedestrian


def compute_hashes(images):
    hashes = b"".join(compute_perceptual_hash(image) or bytes(HASH_BYTES) for image in images)
    return np.frombuffer(hashes, np.uint8).reshape(-1, HASH_BYTES)


def recompress_image(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


@pytest.fixture(scope="module")
def crops():
    """50 identities, then a hard negative of each, all under one camera."""
    rng = np.random.default_rng(0)
    camera, appearances = (
        Camera.sample_random(rng),
        [Appearance.sample_random(rng) for _ in range(50)],
    )
    appearances += [appearance.sample_hard_negative(rng) for appearance in appearances]
    return [
        recompress_image(render_pedestrian(appearance, camera, rng)[0], 90)
        for appearance in appearances
    ]


@pytest.mark.parametrize(
    ("size", "quality"),
    [((64, 128), 95), ((64, 128), 50), ((32, 64), 75), ((128, 256), 75), ((256, 128), 75)],
)
def test_copies_match_their_original(crops, size, quality):
    copies = [recompress_image(crop.resize(size), quality) for crop in crops]
    matches = find_similar_hashes(compute_hashes(copies), compute_hashes(crops))
    is_matched = matches >= 0
    assert is_matched.mean() >= 0.9
    np.testing.assert_equal(matches[is_matched], np.flatnonzero(is_matched))


def test_hard_negatives_on_one_background_do_not_match(crops):
    assert (find_similar_hashes(compute_hashes(crops[:50]), compute_hashes(crops[50:])) < 0).all()


def test_flat_and_tiny_images_do_not_match():
    rng = np.random.default_rng(0)
    images = [Image.new("RGB", (64, 128), (level,) * 3) for level in range(256)]
    for size in [(1, 1), (2, 1), (4, 2)] * 200:
        tiny = Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8))
        images += [tiny, recompress_image(tiny.resize((16, 32)), 75)]
    is_query = np.arange(len(images)) // 2 % 2 == 0
    hashes = compute_hashes(images)
    assert (find_similar_hashes(hashes[is_query], hashes[~is_query]) < 0).all()


def test_one_shape_in_other_colors_does_not_match():
    pixels = np.full((400, 32, 16, 3), 128, np.uint8)
    colors = np.random.default_rng(0).integers(256, size=(2, 400, 1, 1, 3))
    pixels[:, 5:16, 3:12], pixels[:, 16:29, 4:11] = colors
    hashes = compute_hashes(map(Image.fromarray, pixels))
    assert hashes.any(1).mean() > 0.5  # those of low contrast have no hash
    assert (find_similar_hashes(hashes[:200], hashes[200:]) < 0).all()


@pytest.mark.parametrize(("flipped_bits", "is_match"), [(18, True), (19, False)])
def test_search_among_many_hashes_applies_the_distance_limit(flipped_bits, is_match):
    references = np.random.default_rng(0).integers(256, size=(200_000, HASH_BYTES), dtype=np.uint8)
    indices = np.arange(0, len(references), 97)
    bits = np.unpackbits(references[indices], axis=1)
    bits[:, 5 * np.arange(flipped_bits)] ^= 1
    matches = find_similar_hashes(np.packbits(bits, axis=1), references)
    np.testing.assert_equal(matches, indices if is_match else -1)
