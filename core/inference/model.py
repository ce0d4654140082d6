"""`Model`: a trained network that computes features from images."""

import os
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from greyreid.core.config.registry import get_builtin_networks, get_network_name
from greyreid.core.data.provenance import Provenance
from greyreid.core.inference.backends.base import Backend
from greyreid.core.inference.backends.openvino import OpenVinoBackend
from greyreid.core.inference.backends.torch import TorchBackend
from greyreid.core.inference.batching import EncodedImage, ImageInput, embed_in_batches
from greyreid.core.inference.imported.network import find_imported_network
from greyreid.core.inference.pipeline import EmbeddingPipeline
from greyreid.core.models.adapted import AdaptedEmbedder
from greyreid.core.models.network import Embedder
from greyreid.core.models.storage import StoredModel
from greyreid.core.runtime.devices import select_device
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.progress import show_progress

logger = get_logger(__name__)

Images = ImageInput | Sequence[ImageInput]
Device = str | torch.device | None
Precision = Literal["auto", "fp32"]

_MIN_IMAGES_FOR_PROGRESS = 32
_GPU_BATCHES_PER_CHUNK = 32  # copying a chunk to the host synchronises the device
_BACKEND_BUILD_LOCK = threading.Lock()


class Model:
    """Computes Re-ID features from images. Threads may share it. `load_model` opens a stored one.

    Args:
        network: The network to run. It is modified in place, so do not train it afterwards.
        device: The device to run on; by default a GPU, if there is one.
        branches: The branches whose features are concatenated; by default all.
        fingerprint: Identifies the weights, so that a gallery can reject other models' features.
        provenance: The record of the images that the network was fitted on.
        precision: `auto` for the fastest precision whose features agree with fp32, or `fp32`.
        flip: If false, disables the network's averaging over horizontal flips.
        compile: If false, a CPU runs the network in PyTorch instead of OpenVINO. That has a
            shorter start-up and a lower throughput.
    """

    directory: Path | None = None  # The directory that `load_model` read.

    def __init__(
        self,
        network: Embedder,
        device: Device = None,
        branches: Sequence[str] | None = None,
        fingerprint: str = "",
        provenance: Provenance | None = None,
        precision: Precision = "auto",
        flip: bool = True,
        compile: bool = True,
    ) -> None:
        if precision not in ("auto", "fp32"):
            raise UserError(f"precision must be auto or fp32, not {precision!r}")
        if branches is not None and not (branches and set(branches) <= set(network.widths)):
            raise UserError(f"choose branches among {', '.join(network.widths)}, not {branches}")
        self.branch_dims = {
            name: dim for name, dim in network.widths.items() if not branches or name in branches
        }
        self.embedding_dim = sum(self.branch_dims.values())
        self.fingerprint = fingerprint
        if self.branch_dims != network.widths:
            self.fingerprint += f":{','.join(self.branch_dims)}"
        torch_network, device = network.torch_network, select_device(device)
        if torch_network and torch_network.spec.flip_average and not flip:
            torch_network.disable_flip_average()
            self.fingerprint += ":no-flip"
        if not torch_network and device.type != "cpu":
            logger.info(
                f"{network.name} is an imported graph, so it runs on the CPU and not on {device}."
            )
        self.size = network.size
        self.device = device if torch_network else torch.device("cpu")
        self.provenance = provenance or Provenance()
        self.network = network.eval().requires_grad_(False).to(self.device)
        self._requested_precision = precision
        self._use_openvino = compile and self.device.type == "cpu"
        self._backends: dict[bool, Backend] = {}  # by the value of `grey`

    def embed(self, images: Images, grey: bool = False, quiet: bool = False) -> np.ndarray:
        """Compute the features of `images`.

        Args:
            images: One image or a sequence of N. Each is a path, a Pillow image, a uint8 RGB
                array [H, W, 3] or the bytes of an image file, of any size.
            grey: Whether to convert the images to greyscale before every stream.
            quiet: Whether to hide the progress bar.

        Returns:
            L2-normalised float32 features [N, D].

        Raises:
            UserError: An image cannot be decoded, or the features are not finite.
        """
        images, backend = to_image_list(images), self.get_backend(grey)
        precision = backend.precision
        features = np.empty((len(images), self.embedding_dim), np.float32)
        for rows, chunk in self._embed_chunks(backend, images, quiet):
            features[rows] = chunk.cpu().numpy()
        if np.isfinite(features.sum()):
            return features
        self._fall_back_to_fp32(backend, precision)
        return self.embed(images, grey, quiet)

    def embed_on_device(self, images: Images, grey: bool = False, quiet: bool = False) -> Tensor:
        """Compute the features of `images` as `embed` does, without copying them to the host.

        Args:
            images: As for `embed`.
            grey: As for `embed`.
            quiet: As for `embed`.

        Returns:
            L2-normalised float32 features [N, D] on the model's `device`.
        """
        images, backend = to_image_list(images), self.get_backend(grey)
        precision = backend.precision
        features = torch.empty(
            len(images), self.embedding_dim, dtype=torch.float32, device=self.device
        )
        for rows, chunk in self._embed_chunks(backend, images, quiet):
            features[rows] = chunk
        if features.sum().isfinite():
            return features
        self._fall_back_to_fp32(backend, precision)
        return self.embed_on_device(images, grey, quiet)

    @property
    def precision(self) -> str:
        """The precision that `embed` computes in: `fp32`, `bf16` or `fp16`."""
        return self.get_backend().precision

    def get_backend(self, grey: bool = False) -> Backend:
        """Return the backend for colour or `grey` input. The first call for each builds it."""
        if grey not in self._backends:
            with _BACKEND_BUILD_LOCK:
                if grey not in self._backends:
                    self._backends[grey] = self._build_backend(grey)
        return self._backends[grey]

    def get_branch_slice(self, branch: str) -> slice:
        """Return the columns of the features that hold `branch`."""
        end = dict(zip(self.branch_dims, accumulate(self.branch_dims.values()), strict=True))[
            branch
        ]
        return slice(end - self.branch_dims[branch], end)

    def load_base_model(self) -> "Model":
        """Return this adapted model without its site's projection, on the same device."""
        assert isinstance(self.network, AdaptedEmbedder)
        return Model(
            self.network.base,
            self.device,
            precision=self._requested_precision,
            compile=self._use_openvino,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the backends, which cannot be pickled. A copy builds its own."""
        return vars(self) | {"_backends": {}}

    def _build_backend(self, grey: bool) -> Backend:
        network, allow_low_precision = self.network, self._requested_precision == "auto"
        if imported := find_imported_network(network):
            projection = network.projection if isinstance(network, AdaptedEmbedder) else None
            return imported.build_backend(grey, projection)
        pipeline = EmbeddingPipeline(network, list(self.branch_dims), grey)
        # A trace records one code path, and a user's network class may branch on its input.
        is_traceable = (
            network.torch_network
            and get_network_name(type(network.torch_network)) in get_builtin_networks()
        )
        backend: Backend | None = None
        if self._use_openvino and is_traceable:
            backend = OpenVinoBackend.build_if_accurate(pipeline, allow_low_precision)
        return backend or TorchBackend(pipeline, self.device, allow_low_precision)

    def _embed_chunks(
        self, backend: Backend, images: Sequence[ImageInput], quiet: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield consecutive slices of `images`, each with its features on the model's device."""
        chunks = embed_in_batches(backend, images, self.size)
        if self.device.type == "cuda":
            chunks = map(torch.cat, batched(chunks, _GPU_BATCHES_PER_CHUNK))
        if len(images) >= _MIN_IMAGES_FOR_PROGRESS and not quiet:
            chunks = _report_progress(chunks, len(images))
        start = 0
        for chunk in chunks:
            end = start + chunk.shape[0]
            yield slice(start, end), chunk
            start = end

    def _fall_back_to_fp32(self, backend: Backend, failed_precision: str) -> None:
        """Handle non-finite features. Only an fp16 overflow is recoverable."""
        if failed_precision != "fp16":
            raise UserError("the model gives NaN or infinite features; its training diverged")
        logger.info(
            f"The activations of {self.network.name} overflow fp16, so it now runs in fp32."
        )
        backend.precision = "fp32"


def _report_progress(chunks: Iterator[Tensor], image_count: int) -> Iterator[Tensor]:
    with show_progress(None, "embedding", total=image_count, leave=False) as bar:
        for chunk in chunks:
            bar.update(len(chunk))
            yield chunk


def load_model(
    model: StrPath,
    device: Device = None,
    branches: Sequence[str] | None = None,
    trust_code: bool = False,
    precision: Precision = "auto",
    flip: bool = True,
) -> Model:
    """Load a stored model for inference.

    Args:
        model: A run directory, or a model directory such as `RUN/model`.
        device: The device to run on; by default a GPU, if there is one.
        branches: The branches whose features are concatenated; by default all.
        trust_code: Whether to import a network class that greyreid does not ship, if the model
            names one.
        precision: `auto` for the fastest precision whose features agree with fp32, or `fp32`.
        flip: If false, disables the model's averaging over horizontal flips, which halves its cost.

    Returns:
        The model. Its method `embed` computes features.

    Raises:
        UserError: The model is missing or corrupt, or an option does not apply to it.
    """
    stored = StoredModel.from_directory(model)
    network = stored.load_embedder(trust_code)
    loaded = Model(
        network, device, branches, stored.fingerprint, stored.load_provenance(), precision, flip
    )
    loaded.directory = Path(os.path.abspath(model))
    return loaded


def resolve_model(model: Model | StrPath) -> Model:
    """Return `model`, loading it with the default options if it is a path."""
    return model if isinstance(model, Model) else load_model(model)


def to_image_list(images: Any) -> list[Any]:
    """Return one image, or an iterable of images, as a list in which paths are strings."""
    is_pixel_array = (
        isinstance(images, np.ndarray) and images.dtype.kind not in "OU" and images.ndim < 4
    )
    if is_pixel_array or isinstance(images, (str, os.PathLike, Image.Image, EncodedImage)):
        images = [images]
    return [os.fspath(image) if isinstance(image, os.PathLike) else image for image in images]
