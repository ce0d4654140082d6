"""Decoding of single images with Pillow. This module does not import torch."""

import io
import os
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, read_bytes

MAX_PIXELS = 64_000_000
MAX_BYTES = 2**29
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")  # the formats that DALI also decodes

ImageLike = StrPath | Image.Image | np.ndarray
Size = tuple[int, int]  # height, width

# The exceptions that Pillow raises for corrupt files.
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error)
_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG, _SAMPLE_FORMAT_TAG = 274, 258, 339


def open_image(path: StrPath, contents: BinaryIO | None = None) -> Image.Image:
    """Decode `path`, or its already opened `contents`, to RGB with the EXIF orientation applied.

    The format is detected from the bytes, not from the file name. Raises `UserError` if the image
    is corrupt, too large or in an unsupported format.
    """
    contents = contents or io.BytesIO(read_bytes(path, MAX_BYTES))
    try:
        image = Image.open(contents, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if unsupported_format := _describe_ambiguous_format(image):
            raise OSError(
                f"{unsupported_format} has an ambiguous value range; save it as an 8-bit PNG"
            )
        image.load()
        return _convert_to_rgb(image)
    except Image.DecompressionBombError:
        reason = f"more than {MAX_PIXELS:,} pixels, which is the limit"
    except Image.UnidentifiedImageError:
        reason = f"not an image in one of the formats {', '.join(FORMATS)}"
    except _DECODE_ERRORS as error:
        reason = str(error)
    raise UserError(f"cannot read {os.fspath(path)}: {reason}")


def load_pixels(image: ImageLike, size: Size) -> np.ndarray:
    """Return `image` as uint8 [H, W, 3] at `size`, resized bilinearly with antialiasing."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise UserError(
                f"an image must be uint8 [H, W, 3], got {image.dtype} {list(image.shape)}"
            )
        pil_image = Image.fromarray(image)
    elif isinstance(image, Image.Image):
        if image.mode == "F":
            raise UserError("a floating-point image has no defined range; pass 8-bit RGB")
        pil_image = _convert_to_rgb(image)
    elif isinstance(image, str | os.PathLike):
        pil_image = open_image(image)
    else:
        raise UserError(f"an image must be a path, a PIL image or an array, not {type(image)}")
    return np.asarray(pil_image.resize(size[::-1], Image.Resampling.BILINEAR))


def is_reoriented_jpeg(path: str) -> bool:
    """Return whether `path` is a JPEG whose EXIF orientation rotates or mirrors it.

    Only the header is read. An unreadable file returns False, and fails later, in decoding.
    """
    with suppress(*_DECODE_ERRORS), open(path, "rb", buffering=0) as file:
        if b"Exif\0\0" in file.read(1024):
            with Image.open(path, formats=["JPEG"]) as image:
                return _read_orientation(image) != 1
    return False


def _describe_ambiguous_format(image: Any) -> str | None:
    """Describe the pixel format if DALI and Pillow would scale its values differently."""
    if image.mode == "F":
        return "a floating-point image"
    if image.format == "TIFF":
        bits, sample_formats = (
            image.tag_v2.get(tag, (1,)) for tag in (_BITS_PER_SAMPLE_TAG, _SAMPLE_FORMAT_TAG)
        )
        if (
            image.mode in ("LA", "PA", "LAB")
            or not set(bits) <= {1, 8, 16}
            or set(sample_formats) != {1}
        ):
            return f"a {bits[0]}-bit TIFF of mode {image.mode}"
    if image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw":
        max_value = image.tile[0][3][-1]
        return None if max_value in (255, 65_535) else f"a PPM or PGM file with maxval {max_value}"
    return None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    image = _apply_orientation(image)
    if image.mode.startswith("I"):  # `convert` would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _apply_orientation(image: Image.Image) -> Image.Image:
    if (orientation := _read_orientation(image)) == 1:
        return image
    stripped = image.copy()  # `exif_transpose` fails when it rewrites malformed metadata
    stripped.info = {}
    stripped.getexif()[_ORIENTATION_TAG] = orientation
    return ImageOps.exif_transpose(stripped)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which viewers and DALI apply. 1 means no transform."""
    if "exif" in image.info:
        with suppress(*_DECODE_ERRORS):
            (exif := Image.Exif()).load(image.info["exif"])
            return int(exif.get(_ORIENTATION_TAG, 1))
    return 1
