"""Decoding with DALI. Pillow decodes the few files that DALI rejects or would orient wrongly."""

import os
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from greyreid.core.data.loading.pillow import Size, is_reoriented_jpeg, load_pixels
from greyreid.core.runtime.errors import UserError, summarize_error
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

PREFETCH_DEPTH = 2  # batches

Paths = Sequence[str]


class DaliStartupError(UserError):
    """DALI cannot build a pipeline, for example because a driver library is missing."""


def decode_with_dali(
    batches: Iterator[Paths], size: Size, device: torch.device, thread_count: int, strict: bool
) -> Generator[Tensor, None, None]:
    """Yield each of `batches` as uint8 [N, H, W, 3] on `device`, resized to `size`.

    A file that only Pillow can decode raises `UserError` if `strict`, and otherwise logs a warning.
    """
    with tempfile.TemporaryDirectory(prefix="greyreid-") as temporary_directory:
        queue = _PathQueue(batches, size, Path(temporary_directory))
        while True:
            try:
                for images in _run_pipeline(queue.iter_batches(), size, device, thread_count):
                    queue.acknowledge_batch()
                    yield images
                return
            except RuntimeError:
                # An unreadable file breaks the pipeline permanently, and the error omits its path.
                rejected_paths = (p for p in queue.list_pending_paths() if _is_rejected(p, device))
                if (rejected_path := next(rejected_paths, None)) is None:
                    raise
            load_pixels(rejected_path, size)  # raises if the file is corrupt
            if strict:
                raise UserError(
                    f"DALI cannot decode {rejected_path}; convert it, or set data.decoder=auto"
                )
            logger.warning(f"DALI cannot decode {rejected_path}; using Pillow for that file.")
            queue.route_to_pillow(rejected_path)


class _PathQueue:
    """Supplies DALI with paths, and resubmits the unacknowledged batches after a failure.

    A file that needs Pillow is replaced by a temporary bitmap in `directory`.
    """

    def __init__(self, batches: Iterator[Paths], size: Size, directory: Path) -> None:
        self._dali_paths: set[str] = set()
        self._pillow_paths: set[str] = set()
        self._batches, self._size = batches, size
        self._bitmap_paths = (str(directory / f"{number}.bmp") for number in count())
        self._pending: deque[tuple[Paths, Paths]] = deque()  # (requested, submitted to DALI)
        self._retries: deque[Paths] = deque()

    def iter_batches(self) -> Iterator[Paths]:
        """Yield the paths to submit, starting at the oldest unacknowledged batch."""
        while self._pending:
            requested, submitted = self._pending.pop()
            _delete_bitmaps(requested, submitted)
            self._retries.appendleft(requested)
        retries = (self._retries.popleft() for _ in range(len(self._retries)))
        for requested in chain(retries, self._batches):
            submitted = self._substitute_bitmaps(requested)
            self._pending.append((requested, submitted))
            yield submitted

    def acknowledge_batch(self) -> None:
        """Record that the oldest pending batch has been decoded."""
        _delete_bitmaps(*self._pending.popleft())

    def list_pending_paths(self) -> list[str]:
        """Return the original files that DALI has received but not yet returned."""
        return [path for batch, _ in self._pending for path in batch if path in self._dali_paths]

    def route_to_pillow(self, path: str) -> None:
        self._dali_paths.remove(path)
        self._pillow_paths.add(path)

    def _substitute_bitmaps(self, batch: Paths) -> Paths:
        for path in set(batch) - self._dali_paths - self._pillow_paths:  # each header is read once
            # DALI ignores the EXIF orientation if any other EXIF entry is malformed.
            if is_reoriented_jpeg(path):
                self._pillow_paths.add(path)
            else:
                self._dali_paths.add(path)
        if self._pillow_paths.isdisjoint(batch):
            return batch
        return [self._write_bitmap(path) if path in self._pillow_paths else path for path in batch]

    def _write_bitmap(self, path: str) -> str:
        bitmap_path = next(self._bitmap_paths)
        Image.fromarray(load_pixels(path, self._size)).save(bitmap_path)
        return bitmap_path


def _delete_bitmaps(requested: Paths, submitted: Paths) -> None:
    if submitted is not requested:
        for bitmap_path in set(submitted).difference(requested):
            os.unlink(bitmap_path)


def _is_rejected(path: str, device: torch.device) -> bool:
    with suppress(RuntimeError):
        return not list(_run_pipeline(iter([[path]]), (16, 16), device, thread_count=1))
    return True


def _run_pipeline(
    batches: Iterator[Paths], size: Size, device: torch.device, thread_count: int
) -> Iterator[Tensor]:
    from nvidia.dali import Pipeline, fn, types

    if (first_batch := next(batches, None)) is None:
        return
    file_names = (
        [np.frombuffer(os.fsencode(path), np.uint8) for path in batch]
        for batch in chain([first_batch], batches)
    )
    on_gpu = device.type == "cuda"
    pipeline = Pipeline(
        batch_size=len(first_batch),
        num_threads=thread_count,
        device_id=(device.index or 0) if on_gpu else None,
        prefetch_queue_depth=PREFETCH_DEPTH,
        exec_dynamic=True,  # the caller owns the outputs, so torch wraps them without a copy
    )
    with pipeline:
        encoded = fn.io.file.read(fn.external_source(file_names), dont_use_mmap=True)
        if on_gpu:  # nvJPEG's default chroma upsampling differs from Pillow's
            images = fn.decoders.image(encoded, device="mixed", jpeg_fancy_upsampling=True)
        else:
            images = fn.decoders.image(encoded, device="cpu")
        pipeline.set_outputs(
            fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
        )
    try:
        pipeline.build()
    except RuntimeError as error:
        raise DaliStartupError(
            f"DALI failed to start on {device} ({summarize_error(error)})"
        ) from None
    while True:
        try:
            (output,) = pipeline.run(torch.cuda.current_stream(device) if on_gpu else None)
        except StopIteration:
            return
        yield torch.from_dlpack(output.as_tensor())
