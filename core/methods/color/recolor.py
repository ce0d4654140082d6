"""Applies a trained translator: to a dataset's training split, or to render a preview."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from greyreid.core.data.hashes import add_content_hashes, get_byte_digests, require_readable
from greyreid.core.data.loading.source import decode_batches
from greyreid.core.data.provenance import GENERATOR_FILE
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.csv_files import write_table
from greyreid.core.data.readers.tables import BASE_COLUMNS
from greyreid.core.data.table import ImageTable, encode_labels, group_rows_by_code
from greyreid.core.methods.color.color_shift import restore_lightness
from greyreid.core.methods.color.labels import GARMENTS
from greyreid.core.methods.color.translator import Translator
from greyreid.core.models.storage import StoredModel
from greyreid.core.runtime.devices import select_device
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath, hash_values, read_versioned_json
from greyreid.core.runtime.outputs import acquire_lock, require_empty_directory, write_json
from greyreid.core.runtime.progress import show_progress
from greyreid.kernels import make_views

FORMAT = 1
_JOB_FILE = "recolor.json"
_BATCH_SIZE = 32
_TILE_WIDTH, _TILE_HEIGHT, _HEADING_HEIGHT = 64, 128, 28  # of the preview, in pixels


def generate_fakes(
    model: StrPath,
    data: StrPath,
    output_path: StrPath,
    color_count: int = 7,
    max_images: int | None = None,
    device: str | None = None,
    strength: float = 1,
    keep_lightness: bool = False,
) -> int:
    """Generate recoloured copies, or fakes, of the training images, and list them in `fakes.csv`.

    Repeating the call generates only the missing images.

    Args:
        model: A CTGAN run or model directory.
        data: The dataset, whose training split must have identities.
        output_path: A new directory outside `data`, or that of an interrupted call.
        color_count: The number of outfits per identity.
        max_images: The maximum number of source images per identity. Defaults to all.
        device: The device to run on. Defaults to a GPU if there is one.
        strength: The fraction of the colour shift to apply, in (0, 1].
        keep_lightness: Whether to change only the chroma, so that a fake equals its source in grey.

    Returns:
        The number of fakes.
    """
    if color_count < 1:
        raise UserError(f"--colors must be at least 1, not {color_count}")
    if max_images is not None and max_images < 1:
        raise UserError(f"--images must be at least 1, not {max_images}")
    if not 0 < strength <= 1:
        raise UserError(f"--strength must be above 0 and at most 1, not {strength}")
    stored, dataset, directory = (
        StoredModel.from_directory(model),
        read_data(data),
        Path(output_path),
    )
    dataset.require_identities()
    if os.path.isdir(data) and directory.resolve().is_relative_to(Path(data).resolve()):
        raise UserError(
            f"{directory} would be read as part of {data}; set --out to a directory outside it"
        )
    if not os.path.exists(directory / _JOB_FILE):
        require_empty_directory(directory)
    translator: Translator = stored.load_network(Translator).to(select_device(device))
    if not len(dataset.train):
        raise UserError(f"{data} has no training images")

    rows, targets = _assign_targets(dataset.train, translator.color_counts, color_count, max_images)
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    unique_sources = add_content_hashes(dataset.train[unique_rows])
    require_readable(unique_sources)
    sources = unique_sources[inverse]
    names = [f"images/{i // 1000:04}/{i:07}.jpg" for i in range(len(rows))]
    job = {
        "format": FORMAT,
        "model": stored.fingerprint,
        "data": hash_values([*get_byte_digests(unique_sources.digests), *sources.identities]),
        "colors": color_count,
        "images": max_images,
        "strength": None if strength == 1 else strength,
        "keep_lightness": keep_lightness or None,
    }
    with acquire_lock(directory / ".lock", busy_message=f"another job is writing to {directory}"):
        _record_job(directory, job)
        # Batching by source image lets the translator segment each image once for all its outfits.
        batch_starts = range(_BATCH_SIZE, len(rows), _BATCH_SIZE)
        pending_batches = [
            batch
            for batch in np.split(np.argsort(rows, stable=True), batch_starts)
            if not all((directory / names[i]).exists() for i in batch)
        ]
        for batch in show_progress(pending_batches, "recolouring", unit=" batches"):
            paths = sources.paths[batch].tolist()
            fakes = translate_files(translator, paths, targets[batch], strength, keep_lightness)
            for i, pixels in zip(batch, fakes, strict=True):
                _write_jpeg(pixels, directory / names[i])
        stored.load_provenance().get_inheritable().save(directory / GENERATOR_FILE)
        _write_fakes_table(directory / "fakes.csv", names, sources, targets, translator.spec.colors)
    return len(rows)


@torch.no_grad()
def translate_files(
    translator: Translator,
    paths: Sequence[str],
    targets: np.ndarray,
    strength: float = 1,
    keep_lightness: bool = False,
) -> np.ndarray:
    """Recolour the N image files `paths` to the colour indices `targets` [N, G].

    `strength` and `keep_lightness` are as for `generate_fakes`. Returns uint8 images [N, H, W, 3].
    """
    device = next(translator.parameters()).device
    unique_paths, inverse = np.unique(paths, return_inverse=True)
    (pixels,) = decode_batches([unique_paths.tolist()], translator.size, device, "pillow")
    (images,) = make_views(pixels, translator.palette)
    indices, colors = (torch.as_tensor(values, device=device) for values in (inverse, targets))
    fakes = images[indices].lerp(translator.translate_indexed(images, indices, colors), strength)
    if keep_lightness:
        fakes = restore_lightness(images[indices], fakes)
    return ((fakes + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def render_color_grid(translator: Translator, paths: Sequence[str]) -> Image.Image:
    """Render one row per image in `paths`: the original, then each colour of each garment."""
    originals = next(
        decode_batches([paths], translator.size, torch.device("cpu"), "pillow")
    ).numpy()
    columns = {"original": originals}
    for g, (garment, names) in enumerate(translator.spec.colors.items()):
        for color_index, name in enumerate(names):
            targets = np.full((len(paths), len(translator.color_counts)), -1)
            targets[:, g] = color_index
            columns[f"{garment}\n{name}"] = translate_files(translator, paths, targets)
    grid_size = _TILE_WIDTH * len(columns), _HEADING_HEIGHT + _TILE_HEIGHT * len(paths)
    grid = Image.new("RGB", grid_size, "white")
    for x, (heading, column) in enumerate(columns.items()):
        ImageDraw.Draw(grid).text((x * _TILE_WIDTH + 4, 0), heading, "black", spacing=1)
        for y, pixels in enumerate(column):
            tile = Image.fromarray(pixels).resize((_TILE_WIDTH, _TILE_HEIGHT))
            grid.paste(tile, (x * _TILE_WIDTH, _HEADING_HEIGHT + y * _TILE_HEIGHT))
    return grid


def _assign_targets(
    train: ImageTable, color_counts: list[int], outfit_count: int, max_images: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each fake's source row [M] and target colours [M, G].

    An identity's outfits use all colours of a garment before they repeat one.
    """
    outfit_count = min(outfit_count, max(color_counts))
    rows, targets = [], []
    for identity, identity_rows in enumerate(
        group_rows_by_code(encode_labels(train.identities)[0])
    ):
        rng = np.random.default_rng(identity)
        outfits = np.stack([np.resize(rng.permutation(n), outfit_count) for n in color_counts], 1)
        source_rows = np.sort(rng.permutation(identity_rows)[:max_images])
        rows.append(np.tile(source_rows, outfit_count))
        targets.append(outfits.repeat(len(source_rows), axis=0))
    return np.concatenate(rows), np.concatenate(targets)


def _record_job(directory: Path, job: dict[str, object]) -> None:
    """Write the settings `job`. Raises `UserError` if `directory` has other recorded settings."""
    path = directory / _JOB_FILE
    if path.exists():
        previous_job = read_versioned_json(path, FORMAT)
        if changed_keys := [key for key in job if previous_job.get(key) != job[key]]:
            raise UserError(
                f"{directory} was generated with different {', '.join(changed_keys)}; "
                "set --out to a new directory"
            )
    write_json(path, job)


def _write_fakes_table(
    path: Path,
    image_names: list[str],
    sources: ImageTable,
    targets: np.ndarray,
    color_names: dict[str, tuple[str, ...]],
) -> None:
    """Write one row per fake, with its source image's labels and its target colours."""
    row_count = len(image_names)
    color_columns = dict.fromkeys(GARMENTS, [""] * row_count)
    for (garment, names), indices in zip(color_names.items(), targets.T, strict=True):
        color_columns[garment] = [names[i] for i in indices]
    labels = [sources.identities, sources.cameras, sources.tracks, *color_columns.values()]
    columns = dict(zip(BASE_COLUMNS, [image_names, *labels], strict=True))
    columns |= {"split": ["train"] * row_count, "origin_digest": sources.digests}
    if any(sources.labelled_by):  # a fake's identity is no more reliable than its source's
        columns["labelled_by"] = sources.labelled_by
    write_table(path, list(columns), zip(*columns.values(), strict=True))


def _write_jpeg(pixels: np.ndarray, path: Path) -> None:
    """Write by renaming a temporary file, without `fsync`, which would be too slow per image."""
    with translate_file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(".partial")
        Image.fromarray(pixels).save(temporary_path, "JPEG", quality=95, subsampling=0)
        temporary_path.replace(path)
