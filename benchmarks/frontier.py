"""mAP on Market-1501 against latency per crop, for greyreid's models and public ones.

python -m benchmarks.frontier MARKET PUBLIC RUN… [--int8 RUN]

PUBLIC is a directory with the files in `_PUBLIC_MODELS`. Each RUN was trained on MARKET.
"""

import argparse
import json
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import runtimes
from benchmarks.timing import Workload, measure_seconds, summarize_samples
from greyreid.cluster.runs.records import read_scores
from greyreid.core import Embeddings, evaluate, export_onnx
from greyreid.core.config.model_config import StoredConfig
from greyreid.core.data.readers import read_data

Point = dict[str, Any]

# Each model's file name and published mAP. All take 256×128 images.
_PUBLIC_MODELS = {
    "OSNet x0.25": ("osnet_x0_25_msmt17.onnx", 0.750),
    "Intel 0288": ("person-reidentification-retail-0288.xml", 0.589),
    "Intel 0287": ("person-reidentification-retail-0287.xml", 0.766),
    "Intel 0277": ("person-reidentification-retail-0277.xml", 0.877),
}
_REPOSITORY_ROOT = Path(__file__).parent.parent
_ROUND_COUNT = 41
_SAMPLE_SECONDS = 0.04


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.frontier", description=__doc__)
    parser.add_argument("market", type=Path)
    parser.add_argument("public", type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="a directory's name is its label")
    parser.add_argument("--int8", type=Path, action="append", default=[], metavar="RUN")
    arguments = parser.parse_args()

    points: dict[str, Point] = {}
    inferences: dict[str, Workload] = {}
    for name, (file_name, published_map) in _PUBLIC_MODELS.items():
        points[name] = {"mAP": published_map, "ours": False}
        inferences[name] = _prepare_inference(arguments.public / file_name, (256, 128))
    exports = [(run, False) for run in arguments.runs] + [(run, True) for run in arguments.int8]
    with tempfile.TemporaryDirectory() as directory:
        for run, int8 in exports:
            name = f"{run.name}, int8" if int8 else run.name
            size, onnx_path = StoredConfig.from_directory(run).size, Path(directory, f"{name}.onnx")
            export_onnx(run, onnx_path, "raw", int8=int8, data=arguments.market if int8 else None)
            scores = _evaluate_onnx(onnx_path, size, arguments.market) if int8 else read_scores(run)
            assert scores is not None, f"{run} has no test scores"
            points[name] = {"mAP": scores["mAP"], "rank1": scores["rank1"], "ours": True}
            inferences[name] = _prepare_inference(onnx_path, size)

    samples = np.array(
        [list(map(_time_after_warmup, inferences.values())) for _ in range(_ROUND_COUNT)]
    )
    for name, durations in zip(inferences, samples.T, strict=True):
        points[name] |= summarize_samples(durations.tolist())
        print(f"{name}: {100 * points[name]['mAP']:.1f} mAP, {1e3 * points[name]['median']:.2f} ms")
    Path(__file__).with_suffix(".json").write_text(json.dumps(points, indent=1) + "\n")
    _plot_points(points, _REPOSITORY_ROOT / "docs" / "images" / "frontier.png")


def _prepare_inference(graph_path: Path, size: tuple[int, int]) -> Workload:
    """Return a call of the graph on one crop, in OpenVINO on one core, in fp32 or int8."""
    shape = (1, 3, *size)
    compiled = runtimes.compile_with_openvino(graph_path, shape, "fp32", INFERENCE_NUM_THREADS=1)
    crop = np.random.default_rng(0).random(shape, np.float32)
    return partial(compiled.create_infer_request().infer, crop, share_inputs=True)


def _time_after_warmup(function: Workload) -> float:
    """Time `function` after a warm-up, since the previous model has evicted it from the caches."""
    repeat_count = math.ceil(_SAMPLE_SECONDS / measure_seconds(function))
    measure_seconds(function, repeat_count)
    return measure_seconds(function, repeat_count)


def _evaluate_onnx(onnx_path: Path, size: tuple[int, int], data_path: Path) -> dict[str, Any]:
    dataset = read_data(data_path)
    embed = runtimes.build_onnx_embedder(onnx_path, size, len(dataset.gallery))
    query, gallery = (
        Embeddings(embed(table.paths.tolist()), table) for table in (dataset.query, dataset.gallery)
    )
    return evaluate(query, gallery)


def _plot_points(points: dict[str, Point], output_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for is_greyreid, label, color, marker in [
        (True, "greyreid, trained on 2 CPU cores", "#0072b2", "o"),
        (False, "public models, with their published mAP", "#777777", "s"),
    ]:
        coordinates = {
            name: (1e3 * point["median"], 100 * point["mAP"])
            for name, point in points.items()
            if point["ours"] == is_greyreid
        }
        axes.plot(*zip(*coordinates.values(), strict=True), marker, color=color, label=label)
        for name, xy in coordinates.items():
            offset = (0, -14 if "int8" in name else 7)
            axes.annotate(name, xy, offset, textcoords="offset points", ha="center", color=color)
    axes.set(xscale="log", xlabel="milliseconds per crop, in OpenVINO on one core")
    axes.set(ylabel="mAP on Market-1501")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.1)
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main()
