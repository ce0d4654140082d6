"""Evaluates a CTGAN generator on synthetic images, whose garment masks are exact.

python -m benchmarks.translator_quality CTGAN DATA

DATA comes from `greyreid data synth --masks`. Each test query is translated to every other
colour, one garment at a time.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import minimum_filter, uniform_filter
from scipy.spatial import KDTree

from greyreid.core.data.loading.pillow import Size, load_pixels
from greyreid.core.data.readers import read_data
from greyreid.core.data.synthetic import drawing
from greyreid.core.data.table import COLORS_FILE
from greyreid.core.methods.color.labels import GARMENTS, read_attributes
from greyreid.core.methods.color.recolor import translate_files
from greyreid.core.methods.color.translator import Translator
from greyreid.core.models.storage import StoredModel

_GARMENT_LABELS = {"upper": drawing.UPPER, "lower": drawing.LOWER}
_NON_GARMENT_LABELS = {"skin": drawing.SKIN, "bags": drawing.BAG, "background": drawing.BACKGROUND}
_SMOOTHING_WINDOW, _EROSION_WINDOW = (1, 9, 9, 1), (1, 5, 5)  # pixels
_BINS_PER_CHANNEL, _NEIGHBOUR_COUNT = 32, 15
_MIN_CORRECT_FRACTION = 0.9  # of a garment's pixels, for its colour to count as correct


def measure_generator_quality(generator_path: str, data_directory: Path) -> dict[str, float]:
    """Return colour accuracy, pattern correlation, and each region's relative pixel change."""
    generator = StoredModel.from_directory(generator_path).load_network(Translator)
    dataset = read_data(data_directory, quiet=True)
    outfits = read_attributes(data_directory / COLORS_FILE)
    training_images, training_segments = _load_segmented_images(
        data_directory, dataset.train.paths, generator.size
    )
    real_images, segments = _load_segmented_images(
        data_directory, dataset.query.paths, generator.size
    )
    samples_by_metric, changes_by_region = defaultdict(list), defaultdict(list)
    for garment_index, (garment, color_names) in enumerate(generator.spec.colors.items()):
        training_colors, true_colors = (
            np.array([outfits[identity][GARMENTS.index(garment)] for identity in table.identities])
            for table in (dataset.train, dataset.query)
        )
        training_masks = training_segments == _GARMENT_LABELS[garment]
        classifier = _PixelColorClassifier(training_images, training_masks, training_colors)
        masks = segments == _GARMENT_LABELS[garment]
        region_masks = {"inside": masks, "outside": ~masks}
        region_masks |= {name: segments == label for name, label in _NON_GARMENT_LABELS.items()}
        fractions = classifier.compute_color_fractions(real_images, masks, true_colors)
        samples_by_metric["right_color_of_real_images"].append(fractions >= _MIN_CORRECT_FRACTION)
        for color_index, color in enumerate(color_names):
            is_source = true_colors != color
            source_images, source_masks = real_images[is_source], masks[is_source]
            targets = np.full((is_source.sum(), len(generator.color_counts)), -1)
            targets[:, garment_index] = color_index
            fakes = translate_files(generator, dataset.query.paths[is_source].tolist(), targets)
            fractions = classifier.compute_color_fractions(fakes, source_masks, np.array([color]))
            samples_by_metric["share_of_garment"].append(fractions)
            for metric in ("asked_color", f"asked_color/{color}"):
                samples_by_metric[metric].append(fractions >= _MIN_CORRECT_FRACTION)
            correlations = _correlate_lightness(fakes, source_images, source_masks)
            samples_by_metric["pattern"].append(correlations)
            change = np.abs(fakes.astype(np.float32) - source_images).mean(3)
            for region, region_mask in region_masks.items():
                changes_by_region[region].append(change[region_mask[is_source]].mean())
    metrics = {
        metric: float(np.concatenate(samples_by_metric[metric]).mean())
        for metric in sorted(samples_by_metric)
    }
    garment_change = np.mean(changes_by_region.pop("inside"))
    for region, changes in changes_by_region.items():
        metrics[f"change/{region}"] = float(np.mean(changes) / garment_change)
    return metrics


class _PixelColorClassifier:
    """A k-nearest-neighbour classifier of smoothed RGB pixels, stored as a lookup table."""

    def __init__(self, images: np.ndarray, masks: np.ndarray, colors: np.ndarray) -> None:
        """Fit to the pixels of `images` [N, H, W, 3] in `masks`, labelled by `colors` [N]."""
        rng = np.random.default_rng(0)
        color_names, image_labels = np.unique(colors, return_inverse=True)
        pixel_indices = rng.choice(masks.sum(), 30_000)
        pixels = _smooth_within_masks(images, masks)[masks][pixel_indices]
        pixel_labels = image_labels[masks.nonzero()[0][pixel_indices]]
        bin_indices = np.indices([_BINS_PER_CHANNEL] * 3).T.swapaxes(0, 2)
        bin_centres = (bin_indices + 0.5) * 256 / _BINS_PER_CHANNEL
        neighbour_labels = pixel_labels[KDTree(pixels).query(bin_centres, _NEIGHBOUR_COUNT)[1]]
        vote_counts = (neighbour_labels[..., None] == np.arange(len(color_names))).sum(3)
        self._color_by_bin = color_names[vote_counts.argmax(3)]

    def compute_color_fractions(
        self, images: np.ndarray, masks: np.ndarray, colors: np.ndarray
    ) -> np.ndarray:
        """Return the fraction [N] of each mask's pixels whose colour is its entry of `colors`."""
        bins = (_smooth_within_masks(images, masks) * _BINS_PER_CHANNEL / 256).astype(int)
        predictions = self._color_by_bin[*np.moveaxis(bins.clip(0, _BINS_PER_CHANNEL - 1), 3, 0)]
        return (predictions == colors[:, None, None]).mean((1, 2), where=masks)


def _load_segmented_images(
    data_directory: Path, paths: np.ndarray, size: Size
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images [N, H, W, 3] and their segment labels [N, H, W]."""
    masks = (Image.open(data_directory / "masks" / f"{Path(path).stem}.png") for path in paths)
    segments = [mask.resize(size[::-1], Image.Resampling.NEAREST) for mask in masks]
    return np.stack([load_pixels(path, size) for path in paths]), np.array(segments)


def _smooth_within_masks(images: np.ndarray, masks: np.ndarray) -> np.ndarray:
    weights = masks[..., None].astype(np.float32)
    total_weights = uniform_filter(weights, _SMOOTHING_WINDOW) + 1e-6
    return uniform_filter(images * weights, _SMOOTHING_WINDOW) / total_weights


def _correlate_lightness(fakes: np.ndarray, originals: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return each pair's correlation inside its eroded mask. Edge pixels blend with background."""
    eroded_masks = minimum_filter(masks, _EROSION_WINDOW)
    return np.array(
        [
            np.corrcoef(fake[mask].mean(1), original[mask].mean(1))[0, 1]
            for fake, original, mask in zip(fakes, originals, eroded_masks, strict=True)
        ]
    )


if __name__ == "__main__":
    print(json.dumps(measure_generator_quality(sys.argv[1], Path(sys.argv[2])), indent=2))
