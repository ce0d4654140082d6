"""Writes a synthetic dataset in Market-1501's layout."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from greyreid.core.data.output_tables import write_rows
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.csv_files import write_table
from greyreid.core.data.synthetic.drawing import Appearance, Camera, render_pedestrian
from greyreid.core.data.table import COLORS_FILE, encode_labels
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.outputs import require_empty_directory
from greyreid.core.runtime.workers import map_in_processes

MIN_IDENTITIES, MAX_IDENTITIES = 4, 100_000

_CAMERA_COUNT, _CAMERAS_PER_IDENTITY, _IMAGES_PER_CAMERA = 6, 3, 4
_TRAIN, _QUERY, _GALLERY = "bounding_box_train", "query", "bounding_box_test"
_JPEG_QUALITY = 90

_RenderTask = tuple[Path, Appearance, Camera, list[int]]  # the last is the image's seed


def generate_dataset(
    directory: StrPath, identity_count: int = 200, seed: int = 0, masks: bool = False
) -> None:
    """Write a dataset with 12 images of each identity, and a table of clothing colours.

    Args:
        directory: The output directory, which must be empty or absent.
        identity_count: The number of identities. The first half are for training. Every third is a
            hard negative of the one before it.
        seed: Determines the identities, the cameras and the poses.
        masks: Also write `masks/NAME.png` for each image, with the part labels of `drawing`.

    Raises:
        UserError: An argument is out of range, or `directory` is not empty.
    """
    if not MIN_IDENTITIES <= identity_count <= MAX_IDENTITIES:
        raise UserError(
            f"--identities must be from {MIN_IDENTITIES} to {MAX_IDENTITIES:,}, "
            f"not {identity_count}"
        )
    if seed < 0:
        raise UserError(f"--seed must be 0 or more, not {seed}")
    directory = Path(directory)
    require_empty_directory(directory)
    for name in (_TRAIN, _QUERY, _GALLERY):
        (directory / name).mkdir(parents=True)
    mask_directory = directory / "masks" if masks else None
    if mask_directory:
        mask_directory.mkdir()

    rng = np.random.default_rng([seed, 0])
    cameras = [Camera.sample_random(rng) for _ in range(_CAMERA_COUNT)]
    appearances: list[Appearance] = []
    tasks: list[_RenderTask] = []
    for identity in range(1, identity_count + 1):
        if identity % 3 == 0:
            appearance = appearances[-1].sample_hard_negative(rng)
        else:
            appearance = Appearance.sample_random(rng)
        appearances.append(appearance)
        for camera_index in rng.choice(_CAMERA_COUNT, _CAMERAS_PER_IDENTITY, replace=False):
            for image_index in range(_IMAGES_PER_CAMERA):
                test_split = _GALLERY if image_index else _QUERY
                split = _TRAIN if identity <= identity_count // 2 else test_split
                name = f"{identity:04}_c{camera_index + 1}s1_{image_index:06}_00.jpg"
                image_seed = [seed, identity, camera_index, image_index]
                camera = cameras[camera_index]
                tasks.append((directory / split / name, appearance, camera, image_seed))
    map_in_processes(partial(_write_image, mask_directory=mask_directory), tasks, "rendering")
    rows = [
        (f"{identity:04}", appearance.upper_color, appearance.lower_color)
        for identity, appearance in enumerate(appearances, 1)
    ]
    write_table(directory / COLORS_FILE, ["identity", "upper_color", "lower_color"], rows)


def write_tracks(directory: StrPath, out: StrPath) -> None:
    """Write the training split of `directory` to the CSV file `out`, with a `track` column.

    Each pair of identity and camera is one track. Track ids are shuffled, so that they do not
    reveal the identities.
    """
    rows = read_data(directory, quiet=True).train
    (track_codes,) = encode_labels(rows.identities + "\n" + rows.cameras)
    track_ids = np.random.default_rng(0).permutation(track_codes.max() + 1)[track_codes] + 1
    write_rows(out, replace(rows, tracks=track_ids.astype(str).astype(object)))


def _write_image(task: _RenderTask, mask_directory: Path | None) -> None:
    path, appearance, camera, seed = task
    image, mask = render_pedestrian(appearance, camera, np.random.default_rng(seed))
    with translate_file_errors("write", path):
        image.save(path, quality=_JPEG_QUALITY)
        if mask_directory:
            mask.save(mask_directory / f"{path.stem}.png")
