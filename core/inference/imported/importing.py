"""`import_model`: converts an ONNX file or OpenVINO IR to a model directory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from greyreid.core.config.schema import validate_image_size
from greyreid.core.data.loading.pillow import Size, load_pixels
from greyreid.core.data.provenance import Provenance
from greyreid.core.inference.backends.graph import SerializedGraph
from greyreid.core.inference.batching import embed_in_batches
from greyreid.core.inference.imported.graphs import GRAPH_CLASSES, Port, SourceGraph
from greyreid.core.inference.imported.network import BACKEND_CLASSES, ImportedNetwork, ImportedSpec
from greyreid.core.inference.imported.preprocessing import (
    Preprocessing,
    list_candidates,
    sample_labelled_images,
    select_preprocessing,
)
from greyreid.core.inference.input_formats import InputFormat, validate_input_format
from greyreid.core.inference.pipeline import make_probe_images
from greyreid.core.models.storage import save_model
from greyreid.core.runtime.errors import UserError, format_item_list, summarize_error
from greyreid.core.runtime.files import StrPath, detect_file_type
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import require_empty_directory

logger = get_logger(__name__)

_DEFAULT_SIZE = (256, 128)
_MIN_EMBEDDING_DIM, _MAX_EMBEDDING_DIM = 8, 16_384
_MAX_FIXED_BATCH_SIZE = 1024


def import_model(
    file: StrPath,
    out: StrPath,
    input: InputFormat | None = None,
    bgr: bool | None = None,
    *,
    data: StrPath | None = None,
    size: Size | None = None,
    output: str | None = None,
) -> ImportedNetwork:
    """Convert another toolkit's Re-ID model to a model directory.

    Preprocessing that neither the arguments nor the graph determine is selected by retrieval
    accuracy on `data`. Without `data`, normalised RGB is assumed for ONNX, and BGR in 0 to 255 for
    OpenVINO. The choice is logged.

    Args:
        file: An `.onnx` file, or an OpenVINO `.xml` file with its `.bin` in the same directory.
        out: The model directory to write. It must be absent or empty.
        input: The pixel scaling that the graph takes: `normalized`, `raw`, `unit` or `signed`.
        bgr: Whether the graph takes BGR instead of RGB.
        data: Images with tracks or identities, on which to compare the possible preprocessings.
        size: The input (height, width), for a graph whose size is dynamic; by default (256, 128).
        output: The name of the feature output, for a graph that has several outputs.

    Returns:
        The imported network. Its `spec` holds the selected preprocessing.

    Raises:
        UserError: `file` is corrupt, or is not a graph from colour images to feature vectors.
    """
    file = Path(file)
    if input is not None:
        validate_input_format(input)
    require_empty_directory(Path(out))
    graph = _read_graph(file)
    image_port, feature_port = _get_image_input(file, graph), _get_output(file, graph, output)
    batch_size, channels_last = image_port.shape[0], image_port.shape[1] != 3
    graph_size = image_port.shape[1:3] if channels_last else image_port.shape[2:]
    size = _resolve_size(file, graph_size, size)
    input_shape = (batch_size or 1, *((*size, 3) if channels_last else (3, *size)))
    spec_fields: dict[str, Any] = {
        "name": file.stem,
        "runtime": graph.runtime,
        "lengths": list(map(len, graph.contents)),
        "channels_last": channels_last,
        "dtype": image_port.dtype,
        "batch": batch_size,
        "output": feature_port.name,
        "width": _measure_embedding_dim(file, graph, input_shape, feature_port.name),
    }

    def build_network(preprocessing: Preprocessing) -> ImportedNetwork:
        spec = ImportedSpec(**spec_fields, input=preprocessing.input_format, bgr=preprocessing.bgr)
        return ImportedNetwork(spec, size, graph.contents)

    candidates = list_candidates(graph, input, bgr)
    preprocessing = candidates[0]
    if len(candidates) == 1:
        reason = "set by the options" if input or bgr else "inferred from the graph"
    elif data is None:
        reason = "assumed; pass --input and --bgr to set it, or --data to select it by mAP"
    else:
        preprocessing = _compare_candidates(candidates, build_network, data, size)
        reason = "no other is significantly better on --data"
    network = build_network(preprocessing)
    _validate_features(file, network)
    logger.info(f"The input of {file.name} is {preprocessing} ({reason}).")
    save_model(Path(out), network, network.state_dict(), _read_provenance(file, graph))
    return network


@contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    """Raise any exception of the block as a `UserError` that starts with `message`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each parser and runtime has its own exception classes
        raise UserError(f"{message}: {summarize_error(error)}") from None


def _read_graph(file: Path) -> SourceGraph:
    file_type, graph_class = detect_file_type(file), GRAPH_CLASSES.get(file.suffix.lower())
    if file_type or graph_class is None:
        raise UserError(
            f"{file} is {file_type or 'of an unknown file type'}; pass an .onnx file, or "
            "OpenVINO's .xml with its .bin beside it. For backbone weights, set model.pretrained"
        )
    with _translate_errors(f"{file} is corrupt, or is not a valid {graph_class.runtime} graph"):
        return graph_class(file)


def _get_image_input(file: Path, graph: SourceGraph) -> Port:
    ports = graph.inputs
    if len(ports) != 1 or len(shape := ports[0].shape) != 4 or 3 not in (shape[1], shape[3]):
        raise UserError(
            f"{file} takes {_format_ports(ports)}; a Re-ID model takes only colour images, "
            "as [N, 3, H, W] or [N, H, W, 3]"
        )
    (port,) = ports
    dtypes = get_args(ImportedSpec.model_fields["dtype"].annotation)
    if port.dtype not in dtypes:
        raise UserError(f"{file} takes {port.dtype}; the input must be {', '.join(dtypes)}")
    if (shape[0] or 1) > _MAX_FIXED_BATCH_SIZE:
        raise UserError(
            f"{file} has a fixed batch size of {shape[0]:,}; export it with a dynamic one, or one "
            f"of at most {_MAX_FIXED_BATCH_SIZE:,}"
        )
    return port


def _get_output(file: Path, graph: SourceGraph, name: str | None) -> Port:
    ports = [port for port in graph.outputs if name in (None, port.name)]
    if len(ports) != 1:
        raise UserError(
            f"{file} outputs {_format_ports(graph.outputs)}; select the features with --output"
        )
    return ports[0]


def _resolve_size(file: Path, graph_size: tuple[int | None, ...], requested: Size | None) -> Size:
    """Return `graph_size`, with each dynamic dimension taken from `requested` or the default."""
    fallback = _DEFAULT_SIZE if requested is None else validate_image_size(requested)
    size = validate_image_size(
        [fixed or other for fixed, other in zip(graph_size, fallback, strict=True)]
    )
    if requested is not None and size != fallback:
        raise UserError(f"{file} has the fixed input size {size[0]}x{size[1]}; omit --size")
    if requested is None and None in graph_size:
        logger.info(
            f"{file.name} has a dynamic input size, so {size[0]}x{size[1]} is assumed; "
            "--size sets another."
        )
    return size


def _measure_embedding_dim(
    file: Path, graph: SourceGraph, input_shape: tuple[int, ...], output_name: str
) -> int:
    """Run `graph` on zeros, and return the length of its output for each image."""
    with _translate_errors(f"{file} does not run on an input of shape {list(input_shape)}"):
        serialized = SerializedGraph(graph.contents, input_shape, output_name)
        compiled_graph = BACKEND_CLASSES[graph.runtime].compile_graph(serialized, 1, 1)
        output = np.asarray(compiled_graph(np.zeros(input_shape, graph.inputs[0].dtype)))
    dims = [dim for dim in output.shape[1:] if dim != 1]
    if not (
        output.shape[:1] == input_shape[:1]
        and len(dims) == 1
        and _MIN_EMBEDDING_DIM <= dims[0] <= _MAX_EMBEDDING_DIM
        and output.dtype.kind == "f"
    ):
        raise UserError(
            f"{file} outputs {output.dtype} {list(output.shape)}, so it may be a detector or a "
            f"bare backbone; a Re-ID model outputs one vector of {_MIN_EMBEDDING_DIM} to "
            f"{_MAX_EMBEDDING_DIM:,} floats per image"
        )
    return dims[0]


def _compare_candidates(
    candidates: list[Preprocessing],
    build_network: Callable[[Preprocessing], ImportedNetwork],
    data: StrPath,
    size: Size,
) -> Preprocessing:
    """Log the mAP of each of `candidates` on a sample of `data`, and return the best."""
    paths, labels = sample_labelled_images(data)
    images = [load_pixels(path, size) for path in paths]

    def embed_images(preprocessing: Preprocessing) -> np.ndarray:
        backend = build_network(preprocessing).build_backend()
        return torch.cat(list(embed_in_batches(backend, images, size))).nan_to_num().numpy()

    best, scores = select_preprocessing(candidates, embed_images, labels)
    lines = (f"{100 * score:5.1f}  {candidate}" for candidate, score in scores.items())
    logger.info(
        format_item_list(f"The mAP of each preprocessing, on {len(paths)} of your images:", lines)
    )
    return best


@torch.no_grad()
def _validate_features(file: Path, network: ImportedNetwork) -> None:
    """Raise `UserError` unless the outputs on probe images can be Re-ID features."""
    (view,) = network.palette(make_probe_images(network.size).permute(0, 3, 1, 2).float())
    outputs, single_output = network([view]), network([view[:1]])
    if not outputs.isfinite().all():
        raise UserError(f"{file} outputs NaN or infinite features")
    if (outputs == outputs[0]).all():
        raise UserError(f"{file} outputs the same features for every image")
    if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-3:
        raise UserError(
            f"{file} outputs class probabilities; export the features before its classifier"
        )
    if (outputs[0] - single_output[0]).norm() > 0.01 * single_output.norm():
        raise UserError(
            f"{file} outputs different features for one image in two runs; export it in eval mode"
        )


def _read_provenance(file: Path, graph: SourceGraph) -> Provenance:
    """Return the provenance in the metadata of a greyreid export, or else an incomplete one."""
    if not {"provenance", "fingerprint"} <= graph.metadata.keys():
        return Provenance(is_complete=False)
    with _translate_errors(f"{file} has corrupt provenance metadata"):
        return Provenance.from_json(json.loads(graph.metadata["provenance"]), file)


def _format_ports(ports: list[Port]) -> str:
    descriptions = (
        f"{port.name} [{', '.join(str(dim or '?') for dim in port.shape)}]" for port in ports[:8]
    )
    return " and ".join(descriptions) or "nothing"
