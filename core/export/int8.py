"""Static int8 quantisation of an export, calibrated and validated on disjoint user images."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import or_
from pathlib import Path
from types import SimpleNamespace
from typing import Self

import numpy as np
import onnx
import torch

from greyreid.core.data.confirmation import find_unconfirmed_identities
from greyreid.core.data.ground_truth import GroundTruth
from greyreid.core.data.hashes import add_content_hashes, require_readable
from greyreid.core.data.loading.source import decode_batches
from greyreid.core.data.readers import read_data
from greyreid.core.data.sampler import assign_default_labels
from greyreid.core.data.table import DISTRACTOR, ImageTable, group_rows_by_code
from greyreid.core.evaluation.evaluator import score_embeddings
from greyreid.core.export.inputs import ExportPipeline, run_export, split_feeds
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.inference.runtimes import create_onnx_session, import_onnxruntime
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.scoped import suppress_logs_below_error

MIN_IMAGES = 64
MAX_LOSS = 0.01  # of mAP
MAX_NOISE = 0.014  # see `QuantizationReport.noise`; a `distill` student loses 1 mAP at 0.017

_MAX_CALIBRATION_IMAGES, _MAX_VALIDATION_IMAGES = 256, 2048
_IMAGES_PER_LABEL = 16  # or more, if there are too few labels to fill the sample
_LAYER_GROUP_COUNT = 8
_SENSITIVITY_IMAGE_COUNT = 32  # on which the noise of each layer group is measured
_BATCH_SIZE = 16


@dataclass(frozen=True)
class QuantizationSample:
    """Disjoint images on which to calibrate the activation ranges, and to validate the result."""

    calibration: ImageTable
    validation: ImageTable

    @classmethod
    def from_data(cls, source: StrPath) -> Self:
        """Sample the training split of `source` if it has one, so that test images stay unused."""
        data = read_data(source)
        rows = data.train if len(data.train) else ImageTable.concat_rows(data.splits.values())
        rng = np.random.default_rng(0)
        groups = group_rows_by_code(assign_default_labels(rows))
        max_count = _MAX_CALIBRATION_IMAGES + _MAX_VALIDATION_IMAGES
        group_size = max(_IMAGES_PER_LABEL, max_count // len(groups))
        indices = [rng.permutation(groups[i])[:group_size] for i in rng.permutation(len(groups))]
        sample = add_content_hashes(rows[np.concatenate(indices)[:max_count]])
        require_readable(sample)
        if len(sample) < MIN_IMAGES:
            raise UserError(f"--int8 needs {MIN_IMAGES} images or more; {source} has {len(sample)}")
        calibration_count = min(_MAX_CALIBRATION_IMAGES, len(sample) // 2)
        is_calibration = rng.permutation(len(sample)) < calibration_count
        return cls(sample[is_calibration], sample[~is_calibration])


@dataclass(frozen=True)
class QuantizationReport:
    """The int8 model against the fp32 model, on the validation images.

    mAP saturates on identities that the model was trained on, so `noise` is limited as well.
    """

    image_count: int
    noise: float  # the mean squared error of the features, divided by their variance
    mean_ap: tuple[float, float] | None = None  # in fp32 and in int8; None without identities
    map_margin: float = 0  # two standard errors of the difference in mAP

    @property
    def is_acceptable(self) -> bool:
        map_loss = self.mean_ap[0] - self.mean_ap[1] if self.mean_ap else 0
        return self.noise <= MAX_NOISE and map_loss <= max(MAX_LOSS, self.map_margin)

    def __str__(self) -> str:
        text = f"int8 feature error is {self.noise:.2%} on {self.image_count:,} images"
        if self.mean_ap:
            fp32_map, int8_map = self.mean_ap
            text += f", and mAP goes from {100 * fp32_map:.1f} to {100 * int8_map:.1f}"
        return text


def quantize_model(
    contents: bytes, pipeline: ExportPipeline, sample: QuantizationSample
) -> tuple[bytes, QuantizationReport]:
    """Quantise `contents`, the ONNX export of `pipeline`; return the int8 file and its report.

    Layer groups are kept in fp32, the most sensitive first, until the report is acceptable or half
    of the groups are excluded.
    """
    fp32_features = _embed_rows(contents, pipeline, sample.validation)
    sensitivity_rows = sample.calibration[:: len(sample.calibration) // _SENSITIVITY_IMAGE_COUNT]
    for excluded_nodes in _iterate_exclusions(contents, pipeline, sensitivity_rows):
        quantized = _quantize_static(contents, pipeline, sample.calibration, excluded_nodes)
        int8_features = _embed_rows(quantized, pipeline, sample.validation)
        report = _compare_features(fp32_features, int8_features, sample.validation)
        if report.is_acceptable:
            break
    return quantized, report


def _iterate_exclusions(
    contents: bytes, pipeline: ExportPipeline, rows: ImageTable
) -> Iterator[set[str]]:
    """Yield growing sets of node names to keep in fp32, starting with the empty set.

    Layer groups are added by descending error on `rows` when only that group is quantised.
    """
    yield set()
    groups = _group_nodes_by_depth(onnx.load_from_string(contents).graph)
    fp32_features = _embed_rows(contents, pipeline, rows)

    def measure_error(group: set[str]) -> float:
        quantized = _quantize_static(contents, pipeline, rows, set().union(*groups) - group)
        return np.square(_embed_rows(quantized, pipeline, rows) - fp32_features).sum()

    yield from accumulate(sorted(groups, key=measure_error, reverse=True)[: len(groups) // 2], or_)


def _quantize_static(
    contents: bytes,
    pipeline: ExportPipeline,
    calibration_rows: ImageTable,
    excluded_nodes: set[str],
) -> bytes:
    """Return the ONNX file `contents` in QDQ format, with per-channel weight scales."""
    quantization = import_onnxruntime("onnxruntime.quantization")
    session = create_onnx_session(contents)
    batches = _load_batches(pipeline, calibration_rows, batch_size=1)
    feeds = (feed for batch in batches for feed in split_feeds(session, batch))
    with tempfile.TemporaryDirectory() as directory, suppress_logs_below_error("root"):
        quantization.quantize_static(
            onnx.load_from_string(contents),
            file := Path(directory, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "Relu"],  # with Relu, no levels are spent below zero
            nodes_to_exclude=list(excluded_nodes),
            per_channel=True,
            reduce_range=True,  # with all 8 bits, accumulators overflow on CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},  # the mean range per image, not the widest
        )
        return file.read_bytes()


def _group_nodes_by_depth(graph: onnx.GraphProto) -> list[set[str]]:
    """Group the node names of `graph` by the number of convolutions between them and the input."""
    depths: dict[str, int] = {}
    for node in graph.node:
        depth = max((depths.get(name, 0) for name in node.input), default=0)
        depths |= dict.fromkeys(node.output, depth + (node.op_type == "Conv"))
    groups, max_depth = defaultdict(set), max(1, *depths.values())
    for node in graph.node:
        groups[max(0, depths[node.output[0]] - 1) * _LAYER_GROUP_COUNT // max_depth].add(node.name)
    return list(groups.values())


def _load_batches(
    pipeline: ExportPipeline, rows: ImageTable, batch_size: int
) -> Iterator[np.ndarray]:
    path_batches = map(list, np.array_split(rows.paths, -(-len(rows) // batch_size)))
    for images in decode_batches(path_batches, pipeline.input_size, torch.device("cpu"), "pillow"):
        yield pipeline.prepare_input(images).numpy()


def _embed_rows(contents: bytes, pipeline: ExportPipeline, rows: ImageTable) -> np.ndarray:
    session = create_onnx_session(contents)
    batches = _load_batches(pipeline, rows, _BATCH_SIZE)
    return np.concatenate([run_export(session, batch) for batch in batches])


def _compare_features(
    fp32_features: np.ndarray, int8_features: np.ndarray, rows: ImageTable
) -> QuantizationReport:
    squared_error = np.square(int8_features - fp32_features).mean()
    noise = float(squared_error / (fp32_features.var(0).mean() + 1e-30))
    is_labelled = (rows.identities != "") & (rows.identities != DISTRACTOR)
    is_labelled &= ~rows.get_identity_mask(find_unconfirmed_identities(rows))
    labelled = rows[is_labelled]
    if (
        not len(labelled)
        or np.count_nonzero(GroundTruth(labelled, labelled).count_true_matches()) < 2
    ):
        return QuantizationReport(len(rows), noise)

    def compute_ap(features: np.ndarray) -> np.ndarray:
        embeddings = Embeddings(features[is_labelled], labelled)
        return score_embeddings(embeddings, embeddings, device="cpu").average_precision

    precisions = np.array([compute_ap(fp32_features), compute_ap(int8_features)])
    fp32_ap, int8_ap = precisions[:, np.isfinite(precisions[0])]
    margin = 2 * np.std(fp32_ap - int8_ap, ddof=1) / np.sqrt(len(fp32_ap))
    return QuantizationReport(len(rows), noise, (fp32_ap.mean(), int8_ap.mean()), margin)
