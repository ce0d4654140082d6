"""Estimates each identity's clothing colours from its images, for data without colour labels."""

import colorsys

import numpy as np

from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.data.table import ImageTable, encode_labels, group_rows_by_code
from greyreid.core.runtime.workers import map_in_processes

_MAX_IMAGES_PER_IDENTITY = 16
_IMAGE_SIZE = (64, 32)
_TORSO_REGION, _THIGH_REGION = np.s_[:, 16:28, 12:20], np.s_[:, 36:44, 11:21]
# In degrees.
_HUE_UPPER_BOUNDS = [
    (18, "red"),
    (75, "yellow"),
    (185, "green"),
    (250, "blue"),
    (315, "purple"),
    (360, "red"),
]


def estimate_colors(table: ImageTable) -> dict[str, tuple[str, str]]:
    """Return each identity's upper and lower colour names, from its median torso and thigh RGB."""
    identity_rows = group_rows_by_code(encode_labels(table.identities)[0]) if len(table) else []
    sampled_paths = [
        table.paths[rows[:: -(-len(rows) // _MAX_IMAGES_PER_IDENTITY)]] for rows in identity_rows
    ]
    outfits = map_in_processes(_estimate_outfit, sampled_paths, "estimating colours")
    identities = [table.identities[rows[0]] for rows in identity_rows]
    return dict(zip(identities, outfits, strict=True))


def _estimate_outfit(paths: np.ndarray) -> tuple[str, str]:
    pixels = np.stack([load_pixels(path, _IMAGE_SIZE) for path in paths]) / 255
    upper, lower = (
        _classify_color(*np.median(pixels[region].reshape(-1, 3), axis=0))
        for region in (_TORSO_REGION, _THIGH_REGION)
    )
    # Market-1501's labels have no pink or brown upper garments, and no red lower ones.
    return {"pink": "red", "brown": "yellow"}.get(upper, upper), {"red": "pink"}.get(lower, lower)


def _classify_color(red: float, green: float, blue: float) -> str:
    """Return the name of an RGB colour whose channels are in [0, 1]."""
    hue, saturation, value = colorsys.rgb_to_hsv(red, green, blue)
    hue_name = next(name for bound, name in _HUE_UPPER_BOUNDS if 360 * hue <= bound)
    min_chroma = 0.035 if hue_name == "blue" else 0.06  # denim has low chroma
    if saturation * value < min_chroma or saturation < 0.13:
        if value < 0.25:
            return "black"
        return "gray" if value < 0.52 else "white"
    if hue_name == "red" and saturation < 0.5 and value > 0.5:
        return "pink"
    if hue < 48 / 360 and saturation < 0.75 and value < 0.5:
        return "brown"
    return hue_name
