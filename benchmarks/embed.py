"""`Model.embed` from files, against ONNX Runtime and OpenVINO on a CPU and PyTorch on a GPU."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from benchmarks import plain, runtimes
from benchmarks.timing import DEVICE, GREYREID, ON_GPU, Result, Workload, compare_implementations
from greyreid.core import export_onnx, load_model
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.provenance import Provenance
from greyreid.core.inference.model import Model
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.models.storage import make_frozen_copy, save_model

# The image count of each recipe's throughput case.
_IMAGE_COUNTS = {"distill": 1024, "greyreid-cpu": 96, "greyreid-small": 48, "greyreid": 32}
_FORWARD_FLOPS = 72.5e9 / 3  # per image, for the recipe greyreid
_PYTORCH_BATCH_SIZE = 64


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    image_paths = sorted(map(str, data_directory.glob("*/*.jpg")))
    if ON_GPU:
        yield _compare_with_pytorch(np.resize(image_paths, 8 if quick else 4096).tolist())
        return
    for recipe, image_count in ({"distill": 8} if quick else _IMAGE_COUNTS).items():
        with tempfile.TemporaryDirectory() as directory:
            network = _build_network(recipe)
            model_directory, onnx_path = Path(directory, "model"), Path(directory, "model.onnx")
            save_model(model_directory, network, network.state_dict(), Provenance())
            export_onnx(model_directory, onnx_path, "raw")
            models = [load_model(model_directory, precision="fp32"), load_model(model_directory)]
            for model in {model.precision: model for model in models}.values():
                for count in (1, image_count):
                    paths = np.resize(image_paths, count).tolist()
                    yield _compare_with_runtimes(recipe, model, onnx_path, paths)


def _compare_with_runtimes(recipe: str, model: Model, onnx_path: Path, paths: list[str]) -> Result:
    image_count, precision = len(paths), model.precision
    embedders: dict[str, runtimes.Embed] = {
        GREYREID: partial(model.embed, quiet=True),
        "OpenVINO": runtimes.build_openvino_embedder(onnx_path, model.size, image_count, precision),
    }
    if precision == "fp32":  # ONNX Runtime has no bf16 on a CPU.
        embedders["ONNX Runtime"] = runtimes.build_onnx_embedder(onnx_path, model.size, image_count)
    implementations: dict[str, Workload] = {
        name: partial(embed, paths) for name, embed in embedders.items()
    }
    noun, rounds = ("images", 7) if image_count > 1 else ("image", 21)
    case = f"embed, {recipe}, {precision}, {image_count:,} {noun}"
    return compare_implementations(case, implementations, _are_features_close, rounds) | {
        "images": image_count
    }


def _compare_with_pytorch(paths: list[str]) -> Result:
    network = _build_network("greyreid")
    model = Model(make_frozen_copy(network, network.state_dict()))
    network.to(DEVICE)

    @torch.no_grad()
    def embed_with_pytorch() -> np.ndarray:
        batches = batched(paths, _PYTORCH_BATCH_SIZE)
        loader = plain.load_views(batches, network.size, augment=False)
        return torch.nn.functional.normalize(torch.cat(list(map(network, loader)))).cpu().numpy()

    implementations: dict[str, Workload] = {
        GREYREID: partial(model.embed, paths, quiet=True),
        "plain PyTorch": embed_with_pytorch,
    }
    case, flops = f"embed, greyreid, {len(paths):,} images", len(paths) * _FORWARD_FLOPS
    return compare_implementations(case, implementations, _are_features_close, 3, flops) | {
        "images": len(paths)
    }


def _build_network(recipe: str) -> StreamNetwork:
    config = load_recipe(recipe)
    torch.manual_seed(0)
    network = StreamNetwork(config.model, config.data.size).eval().requires_grad_(False)
    # timm zero-initialises each residual branch's last BatchNorm, which would disable the branch.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.3, 0.6)
    return network


def _are_features_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return bool((actual * expected).sum(1).min() >= 0.999)
