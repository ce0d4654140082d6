"""An imported graph as an `Embedder`. Its files are parameters, so it is stored like any model."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from greyreid.core.config.schema import EmbeddingDimension, PositiveInt, Section
from greyreid.core.data.loading.pillow import Size
from greyreid.core.inference.backends.graph import GraphBackend, SerializedGraph, Transform
from greyreid.core.inference.backends.onnxruntime import OnnxRuntimeBackend
from greyreid.core.inference.backends.openvino import OpenVinoIrBackend
from greyreid.core.inference.imported.graphs import MAX_GRAPH_BYTES, Runtime
from greyreid.core.inference.input_formats import INPUT_FORMATS, InputFormat
from greyreid.core.inference.pipeline import make_inference_views
from greyreid.core.models.network import Embedder
from greyreid.core.runtime.errors import UserError
from greyreid.kernels.l2_norm import l2_normalize

PLACEHOLDER_OPERATOR = "greyreid::Imported"  # marks where an export must splice in the graph
BACKEND_CLASSES: dict[Runtime, type[GraphBackend]] = {
    "onnx": OnnxRuntimeBackend,
    "openvino": OpenVinoIrBackend,
}


class ImportedSpec(Section):
    """The stored description of an imported graph."""

    name: str
    runtime: Runtime
    lengths: tuple[Annotated[int, Field(ge=0, le=MAX_GRAPH_BYTES)], ...]  # of its files, in bytes
    input: InputFormat
    bgr: bool
    channels_last: bool
    dtype: Literal["float32", "float16", "float64", "uint8"]  # of its input
    batch: PositiveInt | None  # its fixed batch size, or None if that is dynamic
    output: str  # the name of the output that holds the features
    width: EmbeddingDimension  # the embedding dimension


class ImportedNetwork(Embedder):
    """An imported ONNX or OpenVINO graph. Its files come from `contents` or a state dict."""

    spec_class = ImportedSpec
    spec: ImportedSpec

    def __init__(self, spec: ImportedSpec, size: Size, contents: Sequence[bytes] = ()) -> None:
        super().__init__()
        self.spec, self.size, self.palette = spec, size, INPUT_FORMATS[spec.input]
        self.name, self.widths = spec.name, {"imported": spec.width}
        if contents:
            arrays = [np.frombuffer(file, np.uint8).copy() for file in contents]
        else:
            arrays = [np.zeros(length, np.uint8) for length in spec.lengths]
        self.files = nn.ParameterList(
            nn.Parameter(torch.from_numpy(array), requires_grad=False) for array in arrays
        )
        self._backend: GraphBackend | None = None

    @property
    def contents(self) -> list[bytes]:
        """The bytes of each of the graph's files."""
        return [file.cpu().numpy().tobytes() for file in self.files]

    def build_backend(
        self, grey: bool = False, projection: Transform | None = None
    ) -> GraphBackend:
        """Return a backend for this graph, followed by an adapted model's `projection`, if any.

        With `grey`, the backend converts its images to greyscale.
        """

        def preprocess_images(images: Tensor) -> Tensor:
            return self.convert_input(*make_inference_views(images, self.palette, grey))

        def postprocess_outputs(outputs: Tensor) -> Tensor:
            features = l2_normalize(outputs)
            return features if projection is None else l2_normalize(projection(features))

        spec = self.spec
        image_shape = (*self.size, 3) if spec.channels_last else (3, *self.size)
        graph = SerializedGraph(self.contents, (spec.batch or 1, *image_shape), spec.output)
        backend_class = BACKEND_CLASSES[spec.runtime]
        return backend_class(graph, self.size, preprocess_images, postprocess_outputs)

    def forward(self, views: Sequence[Tensor], branches: Sequence[str] | None = None) -> Tensor:
        """Return the graph's output [N, D] for one float view [N, 3, H, W], as a teacher needs."""
        (images,) = views
        if images.requires_grad:
            raise UserError(
                f"this needs gradients, and {self.name} is an imported graph, which has none; "
                "train `distill` with it as the teacher, and pass the student instead"
            )
        inputs = self.convert_input(images)
        if torch.onnx.is_in_onnx_export():
            shape = (inputs.shape[0], self.spec.width)
            return torch.onnx.ops.symbolic(
                PLACEHOLDER_OPERATOR, [inputs], dtype=torch.float32, shape=shape
            )
        if self._backend is None:
            self._backend = self.build_backend()
        return self._backend.run_graph(inputs.cpu()).to(inputs.device)

    def convert_input(self, images: Tensor) -> Tensor:
        """Convert float RGB `images` [N, 3, H, W] to the graph's channels, layout and dtype."""
        spec = self.spec
        if spec.bgr:
            images = images.flip(1)
        if spec.channels_last:
            images = images.permute(0, 2, 3, 1)
        if spec.dtype == "uint8":
            images = images.round()
        return images.to(getattr(torch, spec.dtype))

    def __getstate__(self) -> dict[str, Any]:
        """Omit the backend, which cannot be pickled. A copy builds its own."""
        return super().__getstate__() | {"_backend": None}


def find_imported_network(module: nn.Module) -> ImportedNetwork | None:
    """Return the imported graph that `module` is or contains, if any."""
    return next((child for child in module.modules() if isinstance(child, ImportedNetwork)), None)
