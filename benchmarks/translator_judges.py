"""Evaluates CTGAN generators on real images.

python -m benchmarks.translator_judges MARKET ATTRIBUTES GREY CTGAN…

Real images have no garment masks, so two models evaluate the generated ones: a colour classifier,
trained here on real images only, and GREY, a Re-ID model that was trained on greyscale images.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core import Embeddings, evaluate, keep_freed_memory, load_model
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import ImageTable
from greyreid.core.inference.model import Model
from greyreid.core.methods.color.color_shift import restore_lightness
from greyreid.core.methods.color.labels import GARMENTS, read_attributes
from greyreid.core.methods.color.translator import Translator
from greyreid.core.models.storage import StoredModel
from greyreid.kernels import make_views

_CLASSIFIER_INPUT_SIZE, _TRAINING_STEPS, _BATCH_SIZE = (64, 32), 1000, 64
_TRANSLATION_BATCH_SIZE = 16
_TEST_IDENTITY_COUNT = 250  # the first identities of the test split
_ACHROMATIC_COLORS = ("black", "white", "grey", "gray")


class ColorClassifier(nn.Sequential):
    """Predicts garment colours. Training is class-balanced, as the generators' targets are."""

    def __init__(self, paths: np.ndarray, colors: np.ndarray) -> None:
        """Train on `paths` [N]. `colors` [N, 2] names the upper and lower colours, or is empty."""
        torch.manual_seed(0)
        super().__init__()
        self.color_names = np.array(sorted(set(colors.ravel()) - {""}))
        for in_channels, out_channels in [(3, 16), (16, 32), (32, 64)]:
            convolution = nn.Conv2d(in_channels, out_channels, 3, 2, 1)
            self.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU()])
        self.extend([nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()])
        self.extend([nn.AvgPool2d((1, 4)), nn.Flatten(), nn.Linear(512, 2 * len(self.color_names))])
        images = _load_images(paths, _CLASSIFIER_INPUT_SIZE)
        labels = torch.from_numpy(np.where(colors == "", -1, self.color_names.searchsorted(colors)))
        sample_weights = torch.stack(
            [(column >= 0) / (column + 1).bincount()[column + 1] for column in labels.T]
        ).sum(0)
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, _TRAINING_STEPS)
        for step in range(_TRAINING_STEPS):
            rows = torch.multinomial(sample_weights, _BATCH_SIZE)
            logits = self._compute_logits(images[rows].flip(3) if step % 2 else images[rows])
            optimizer.zero_grad()
            F.cross_entropy(logits, labels[rows], ignore_index=-1).backward()
            optimizer.step()
            scheduler.step()
        self.eval()

    def predict_colors(self, images: Tensor) -> np.ndarray:
        """Return the upper and lower colour names [N, 2] of `images` [N, 3, H, W]."""
        resized_images = F.interpolate(images, _CLASSIFIER_INPUT_SIZE, mode="area")
        return self.color_names[self._compute_logits(resized_images).argmax(1)]

    def _compute_logits(self, images: Tensor) -> Tensor:
        return self(images).unflatten(1, (-1, 2))


@torch.no_grad()
def evaluate_generator(
    generator: Translator,
    classifier: ColorClassifier,
    grey_model: Model,
    table: ImageTable,
    true_colors: np.ndarray,
) -> dict[str, float]:
    """Return colour accuracies and grey-model mAPs for the images of `table`.

    Each garment is first translated to every other colour. Then three sets of generated images
    are queries against the real ones:

    - `hues`: each chromatic garment gets another hue at random.
    - `hues_alone`: the same, with `recolor --keep-lightness`.
    - `mildest`: both garments get the colour that changes their lightness least.
    """
    real_images, metrics = _load_images(table.paths, generator.size), {}
    mildest_targets, hue_targets = np.full((2, len(table), len(generator.color_counts)), -1)
    for garment_index, (garment, color_names) in enumerate(generator.spec.colors.items()):
        column = GARMENTS.index(garment)
        source_colors, hits, lightness_changes = true_colors[:, column], [], []
        for color_index, color in enumerate(color_names):
            targets = np.full_like(mildest_targets, -1)
            targets[:, garment_index] = color_index
            fakes = _translate_images(generator, real_images, targets)
            hits.append(classifier.predict_colors(fakes)[source_colors != color, column] == color)
            change = _compute_lightness_change(fakes, real_images)
            lightness_changes.append(np.where(source_colors == color, np.inf, change))
        mildest_targets[:, garment_index] = np.argmin(lightness_changes, axis=0)
        hue_targets[:, garment_index] = _sample_hues(source_colors, color_names, garment_index)

        predictions = classifier.predict_colors(real_images)[:, column]
        metrics[f"{garment}/real"] = (predictions == source_colors)[source_colors != ""].mean()
        for color in color_names:
            if color in source_colors:
                is_correct = predictions[source_colors == color] == color
                metrics[f"{garment}/real/{color}"] = is_correct.mean()
        metrics[f"{garment}/asked"] = np.concatenate(hits).mean()
        for color, color_hits in zip(color_names, hits, strict=True):
            metrics[f"{garment}/asked/{color}"] = color_hits.mean()

    gallery = _embed_images(grey_model, real_images, table)
    target_sets = {"hues": hue_targets, "hues_alone": hue_targets, "mildest": mildest_targets}
    for set_name, targets in target_sets.items():
        fakes = _translate_images(generator, real_images, targets)
        if set_name == "hues_alone":
            fakes = restore_lightness(real_images, fakes)
        is_changed = (targets >= 0).any(1)
        queries = _embed_images(grey_model, fakes, table).select_rows(is_changed)
        predictions = classifier.predict_colors(fakes)
        hits = [
            (predictions[:, GARMENTS.index(garment)] == np.array(names)[indices])[indices >= 0]
            for (garment, names), indices in zip(
                generator.spec.colors.items(), targets.T, strict=True
            )
        ]
        metrics[f"asked/{set_name}"] = np.concatenate(hits).mean()
        metrics[f"grey_mAP/{set_name}/queries"] = is_changed.sum()
        metrics[f"grey_mAP/{set_name}/real"] = evaluate(gallery.select_rows(is_changed), gallery)[
            "mAP"
        ]
        metrics[f"grey_mAP/{set_name}/fakes"] = evaluate(queries, gallery)["mAP"]
    return {key: round(float(value), 4) for key, value in metrics.items()}


def _sample_hues(source_colors: np.ndarray, color_names: Sequence[str], seed: int) -> np.ndarray:
    """Return the index of another chromatic colour for each chromatic source, and otherwise -1."""
    is_chromatic = ~np.isin(color_names, _ACHROMATIC_COLORS)
    is_allowed = is_chromatic & (source_colors[:, None] != np.array(color_names))
    color_indices = (np.random.default_rng(seed).random(is_allowed.shape) * is_allowed).argmax(1)
    return np.where(np.isin(source_colors, ["", *_ACHROMATIC_COLORS]), -1, color_indices)


def _load_images(paths: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Return images [N, 3, H, W] from -1 to 1, as a generator takes them."""
    pixels = np.stack([load_pixels(path, size) for path in paths])
    return make_views(torch.from_numpy(pixels), Translator.palette)[0]


def _embed_images(model: Model, images: Tensor, table: ImageTable) -> Embeddings:
    features = model.embed(((images + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy())
    return Embeddings.of(features, identities=table.identities, cameras=table.cameras)


def _translate_images(generator: Translator, images: Tensor, targets: np.ndarray) -> Tensor:
    target_batches = torch.from_numpy(targets).split(_TRANSLATION_BATCH_SIZE)
    return torch.cat(list(map(generator, images.split(_TRANSLATION_BATCH_SIZE), target_batches)))


def _compute_lightness_change(fakes: Tensor, real_images: Tensor) -> np.ndarray:
    weights = torch.tensor(Translator.palette.grey_weights)
    return ((fakes - real_images).permute(0, 2, 3, 1) @ weights).abs().mean((1, 2)).numpy()


def main(data_path: str, attributes_path: str, grey_model_path: str, *generator_paths: str) -> None:
    keep_freed_memory()
    dataset, outfits = read_data(data_path, quiet=True), read_attributes(Path(attributes_path))
    test_identities = set(sorted(set(dataset.query.identities))[:_TEST_IDENTITY_COUNT])
    test_table = dataset.query[dataset.query.get_identity_mask(test_identities)]
    training_colors, test_colors = (
        np.array([outfits[identity] for identity in table.identities])
        for table in (dataset.train, test_table)
    )
    classifier = ColorClassifier(dataset.train.paths, training_colors)
    grey_model = load_model(grey_model_path)
    for path in generator_paths:
        generator = StoredModel.from_directory(path).load_network(Translator)
        metrics = evaluate_generator(generator, classifier, grey_model, test_table, test_colors)
        print(path, json.dumps(metrics, indent=2), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
