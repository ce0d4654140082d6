"""Decodes images into uint8 batches and passes them to a backend, overlapping the two."""

import io
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.loading.pillow import ImageLike, Size, load_pixels, open_image
from greyreid.core.data.loading.source import decode_batches, to_device
from greyreid.core.inference.backends.base import Backend
from greyreid.core.runtime.workers import get_local_cpu_count, map_in_threads

EncodedImage = bytes | bytearray | memoryview  # the contents of an image file
ImageInput = ImageLike | EncodedImage

_MIN_IMAGES_FOR_PREFETCH = 4  # with fewer, starting threads costs more than it saves
_MIN_IMAGES_FOR_DALI = 512
_MAX_DECODER_THREADS = 16
_QUEUED_BATCHES_PER_STREAM = 8


def embed_in_batches(
    backend: Backend, images: Sequence[ImageInput], size: Size
) -> Iterator[Tensor]:
    """Yield the features [n, D] of consecutive batches of `images`, on the backend's device.

    The images are resized to `size`. If the backend asks for several workers, each decodes and
    embeds its own batch. Otherwise background threads decode ahead of the calling thread.
    """
    plan, device = backend.plan_batches(len(images)), backend.device
    starts = range(0, len(images), plan.batch_size)

    def decode_batch(start: int) -> np.ndarray:
        pixels = np.empty((min(plan.batch_size, len(images) - start), *size, 3), np.uint8)
        for row, index in enumerate(range(start, start + len(pixels))):
            pixels[row] = load_pixels(_open_if_encoded(images[index], index), size)
        return pixels

    def decode_and_embed(start: int) -> Tensor:
        return backend.embed_batch(to_device(decode_batch(start), device), plan)

    if plan.worker_count > 1:
        prefetch_depth = _QUEUED_BATCHES_PER_STREAM * plan.stream_count
        yield from map_in_threads(decode_and_embed, starts, plan.worker_count, prefetch_depth)
    elif len(images) < _MIN_IMAGES_FOR_PREFETCH:
        yield from map(decode_and_embed, starts)
    elif _should_use_dali(images, device):
        path_batches = (images[start : start + plan.batch_size] for start in starts)
        with closing(decode_batches(path_batches, size, device, "auto")) as batches:
            yield from (backend.embed_batch(batch, plan) for batch in batches)
    else:
        thread_count = min(_MAX_DECODER_THREADS, get_local_cpu_count())
        decoded = map_in_threads(decode_batch, starts, thread_count, max(2, thread_count))
        with closing(decoded):
            yield from (backend.embed_batch(to_device(array, device), plan) for array in decoded)


def _should_use_dali(images: Sequence[ImageInput], device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and len(images) >= _MIN_IMAGES_FOR_DALI
        and all(isinstance(image, str) for image in images)
    )


def _open_if_encoded(image: Any, index: int) -> ImageLike:
    if isinstance(image, EncodedImage):
        return open_image(f"the encoded image at index {index}", io.BytesIO(image))
    return image
