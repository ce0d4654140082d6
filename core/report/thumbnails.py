"""Thumbnails and heatmaps as JPEG data URIs."""

import base64
import io

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.runtime.errors import UserError

_THUMBNAIL_SIZE = (128, 64)
_COLORMAP = np.array([(0, 0, 40), (110, 20, 130), (235, 90, 40), (255, 250, 160)])  # low to high


def render_thumbnail(path: str | None) -> str | None:
    """Return a thumbnail of the image at `path`, or None if it cannot be read."""
    try:
        return _encode_data_uri(load_pixels(path or "", _THUMBNAIL_SIZE))
    except UserError:
        return None


def render_heatmap(path: str, values: Tensor) -> str:
    """Return a thumbnail of the image at `path`, overlaid with min-max scaled `values` [h, w]."""
    background = load_pixels(path, _THUMBNAIL_SIZE).mean(2, keepdims=True)
    resized = F.interpolate(values[None, None], _THUMBNAIL_SIZE, mode="bilinear")[0, 0]
    array = resized.cpu().numpy()
    levels = (array - array.min()) / (np.ptp(array) or 1) * (len(_COLORMAP) - 1)
    channels = [np.interp(levels, range(len(_COLORMAP)), channel) for channel in _COLORMAP.T]
    return _encode_data_uri((0.6 * np.stack(channels, axis=2) + 0.4 * background).astype(np.uint8))


def _encode_data_uri(pixels: np.ndarray) -> str:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
