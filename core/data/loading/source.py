"""Image sources: indices in, uint8 [N, H, W, 3] tensors on the device out."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.loading.dali import PREFETCH_DEPTH, DaliStartupError, decode_with_dali
from greyreid.core.data.loading.pillow import ImageLike, Size, load_pixels
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.workers import get_local_cpu_count, map_in_threads

logger = get_logger(__name__)

_MAX_THREADS = 16

Indices = np.ndarray | Sequence[int]


class ImageSource(ABC):
    """A fixed sequence of images, served by index at one `size` (height, width) on one `device`.

    A source with cheap random access, such as a cache on the device, implements only `get_batch`.
    A source that has to read and decode also overrides `iter_batches`, to prefetch.
    """

    def __init__(self, size: Size, device: torch.device) -> None:
        self.size, self.device = size, device

    @abstractmethod
    def get_batch(self, indices: Indices) -> Tensor:
        """Return the images at `indices` [N] as uint8 [N, H, W, 3]. The caller owns the tensor."""

    def iter_batches(self, index_batches: Iterable[Indices]) -> Generator[Tensor, None, None]:
        """Yield `get_batch(indices)` for each of `index_batches`, which may be read in advance.

        No batch may be larger than the first. Close the generator to stop its prefetching.
        """
        for indices in index_batches:
            yield self.get_batch(indices)


class StreamingImageSource(ImageSource):
    """Decodes the files `paths` on every request, with `decoder`: auto, dali or pillow."""

    def __init__(
        self, paths: np.ndarray, size: Size, device: torch.device, decoder: str = "auto"
    ) -> None:
        super().__init__(size, device)
        self._paths, self._decoder = paths, decoder

    def get_batch(self, indices: Indices) -> Tensor:
        """Start a decoder for this one batch. For a sequence of batches, use `iter_batches`."""
        (images,) = self.iter_batches([indices])
        return images

    def iter_batches(self, index_batches: Iterable[Indices]) -> Generator[Tensor, None, None]:
        path_batches = (self._paths[np.asarray(indices)].tolist() for indices in index_batches)
        return decode_batches(path_batches, self.size, self.device, self._decoder)


def open_image_source(
    paths: np.ndarray, size: Size, device: torch.device, decoder: str = "auto"
) -> ImageSource:
    """Return the source that serves the files `paths` [M] at `size` on `device`."""
    return StreamingImageSource(paths, size, device, decoder)


def has_dali() -> bool:
    """Return whether DALI is installed, without importing it."""
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def decode_batches(
    batches: Iterable[Sequence[Any]], size: Size, device: torch.device, decoder: str = "auto"
) -> Generator[Tensor, None, None]:
    """Decode and resize batches of images, with prefetching.

    Args:
        batches: Lists of images. DALI accepts only paths, and no batch larger than the first.
            Pillow accepts any `ImageLike`.
        size: The output (height, width).
        device: The output device.
        decoder: "dali", "pillow", or "auto" for DALI with Pillow as the fallback.

    Returns:
        A generator of uint8 [N, H, W, 3] tensors. Close it to stop the prefetching.
    """
    if decoder == "dali" and not has_dali():
        raise UserError(
            "data.decoder=dali, but DALI is not installed; install it, or set data.decoder=pillow"
        )
    if decoder == "pillow" or not has_dali():
        return _decode_with_pillow(iter(batches), size, device)
    if decoder == "dali":
        return decode_with_dali(iter(batches), size, device, _get_thread_count(), strict=True)
    return _decode_with_fallback(iter(batches), size, device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`, through pinned memory so that the host does not block."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _get_thread_count() -> int:
    return min(_MAX_THREADS, get_local_cpu_count())


def _decode_with_fallback(
    batches: Iterator[Sequence[str]], size: Size, device: torch.device
) -> Generator[Tensor, None, None]:
    """Decode with DALI, or with Pillow if DALI's first pipeline cannot be built."""
    # DALI consumes the first batch before it builds the pipeline.
    first_batch, has_yielded = list(islice(batches, 1)), False
    try:
        decoded_batches = decode_with_dali(
            chain(first_batch, batches), size, device, _get_thread_count(), strict=False
        )
        with closing(decoded_batches):
            for images in decoded_batches:
                has_yielded = True
                yield images
    except DaliStartupError as error:
        if has_yielded:
            raise
        logger.warning(f"{error}; falling back to Pillow.")
        yield from _decode_with_pillow(chain(first_batch, batches), size, device)


def _decode_with_pillow(
    batches: Iterator[Sequence[ImageLike]], size: Size, device: torch.device
) -> Generator[Tensor, None, None]:
    def load_batch(batch: Sequence[ImageLike]) -> np.ndarray:
        return np.stack([load_pixels(image, size) for image in batch])

    thread_count = _get_thread_count()
    prefetch_depth = max(PREFETCH_DEPTH, thread_count)
    with closing(map_in_threads(load_batch, batches, thread_count, prefetch_depth)) as arrays:
        for pixels in arrays:
            yield to_device(pixels, device)
