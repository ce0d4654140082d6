"""Linking synthetic tracks, against the nearest-neighbour search alone; and fitting `adapt`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from benchmarks.timing import DEVICE, GREYREID, Result, Workload, compare_implementations
from greyreid.core.retrieval.neighbours import build_knn_graph
from greyreid.core.sites.features import TrackFeatures
from greyreid.core.sites.fitting import fit_projection
from greyreid.core.sites.linking import link_tracks
from greyreid.core.sites.metrics import compute_link_metrics
from greyreid.core.sites.similarity import NEIGHBOUR_COUNT
from greyreid.core.sites.tracks import Tracks

_EMBEDDING_DIM, _LATENT_DIM = 768, 64
_CAMERA_COUNT = 20
_IMAGES_PER_TRACK = 4
_SECONDS_PER_DAY = 86_400


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    for track_count in [300] if quick else [10_000, 100_000]:
        yield _benchmark_linking(track_count)
    yield _benchmark_fitting(100 if quick else 2048)


def _benchmark_linking(track_count: int) -> Result:
    features, tracks, identities = _generate_site(track_count)

    def link_and_check() -> None:
        predicted_labels = link_tracks(features, tracks, device=DEVICE).labels
        assert compute_link_metrics(predicted_labels, identities)["f1"] > 0.9

    implementations: dict[str, Workload] = {
        GREYREID: link_and_check,
        f"{GREYREID}'s neighbour search alone": partial(
            build_knn_graph, features.to(DEVICE), NEIGHBOUR_COUNT + 1
        ),
    }
    initial_bytes = psutil.Process().memory_info().rss
    case = f"linking {track_count:,} tracks of {_EMBEDDING_DIM} features"
    timings = compare_implementations(
        case, implementations, None, rounds=3 if track_count <= 10_000 else 0
    )
    process_bytes = initial_bytes + timings["sides"][GREYREID]["peak_bytes"]
    return timings | {"process_bytes": process_bytes, "feature_bytes": features.nbytes}


def _benchmark_fitting(track_count: int) -> Result:
    features, tracks, _ = _generate_site(track_count)
    track_indices = torch.arange(track_count).repeat_interleave(_IMAGES_PER_TRACK)
    noise = torch.randn(len(track_indices), _EMBEDDING_DIM) / 50
    image_features = torch.nn.functional.normalize(features[track_indices] + noise)
    track_features = TrackFeatures.from_images(image_features, track_indices)
    fit: Workload = partial(fit_projection, track_features, tracks)
    return compare_implementations(
        f"fitting a projection, {track_count:,} tracks", {GREYREID: fit}, None, rounds=1
    )


def _generate_site(track_count: int) -> tuple[Tensor, Tracks, np.ndarray]:
    """Return one day's normalised features [T, D], tracks and identities [T].

    The number of tracks per identity follows Zipf's law.
    """
    rng = np.random.default_rng(0)
    tracks_per_identity = rng.zipf(2.2, track_count).clip(max=200)
    identities = np.repeat(np.arange(track_count), tracks_per_identity)[:track_count]
    identities = rng.permutation(identities)
    start_times = rng.uniform(0, _SECONDS_PER_DAY, track_count)
    latents = rng.standard_normal((identities.max() + 1, _LATENT_DIM), np.float32)[identities]
    latents += 0.45 * rng.standard_normal(latents.shape, np.float32)
    projection = rng.standard_normal((_LATENT_DIM, _EMBEDDING_DIM), np.float32)
    features = torch.from_numpy(latents @ projection)
    cameras = rng.integers(_CAMERA_COUNT, size=track_count)
    tracks = Tracks(cameras, np.stack([start_times, start_times + 5], axis=1))
    return torch.nn.functional.normalize(features, out=features), tracks, identities
