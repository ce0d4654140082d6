"""Measures `link`'s precision on labelled sites, or fits the coefficients of its estimate.

    python -m benchmarks.link_calibration [--fit] GALLERY...

Each gallery is `greyreid embed` of a site with identities, cameras and tracks. Sites with fewer
identities and fewer matches are sampled from it, and each is linked with and without adaptation.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit
from torch import Tensor

from greyreid.core import Embeddings
from greyreid.core.data.table import encode_labels
from greyreid.core.sites.features import TrackFeatures
from greyreid.core.sites.fitting import project_out_of_sample
from greyreid.core.sites.linkage import Dendrogram
from greyreid.core.sites.linking import build_dendrogram, link_tracks
from greyreid.core.sites.metrics import compute_link_metrics
from greyreid.core.sites.precision import COEFFICIENTS, compute_predictors
from greyreid.core.sites.tracks import TrackedImages, Tracks
from greyreid.kernels.l2_norm import l2_normalize

_UNMATCHED_FRACTIONS = (0, 0.25, 0.5, 0.75, 0.9, 1)
_IDENTITY_COUNTS = (6, 15, 40, 100, 300, None)
_SEED_COUNT, _RANDOM_SITE_COUNT, _RANDOM_SITE_WEIGHT = 3, 160, 0.5


@dataclass(frozen=True)
class Site:
    features: Tensor  # [T, D]
    tracks: Tracks
    identities: np.ndarray  # [T]


def sample_sites(
    gallery: Embeddings, unmatched_fraction: float, identity_count: int | None, seed: int
) -> tuple[Site, Site]:
    """Return a site of `identity_count` identities, without and with adaptation.

    Identities are reduced to one track each, until `unmatched_fraction` of tracks have no match.
    """
    rng, images = np.random.default_rng(seed), TrackedImages.from_rows(gallery.labels)
    identities = encode_labels(gallery.labels.identities)[0][images.select_rows(1)]
    selected = rng.permutation(identities.max() + 1)[:identity_count]
    groups = [rng.permutation(np.flatnonzero(identities == index)) for index in selected]
    for index, group in enumerate(groups):
        sizes = list(map(len, groups))
        if sizes.count(1) < unmatched_fraction * sum(sizes):
            groups[index] = group[:1]
    track_indices = np.sort(np.concatenate(groups))
    is_selected = np.isin(images.track_indices, track_indices)
    features = TrackFeatures.from_images(
        torch.from_numpy(gallery.features[is_selected]),
        torch.from_numpy(track_indices.searchsorted(images.track_indices[is_selected])),
    )
    tracks = images.tracks[track_indices]
    site = Site(l2_normalize(features.means), tracks, identities[track_indices])
    return site, replace(site, features=project_out_of_sample(features, tracks))


def generate_random_sites() -> Iterator[Site]:
    """Yield Gaussian features for cases that public data lacks: repeat visits and uniforms."""
    rng = np.random.default_rng(0)
    for index in range(_RANDOM_SITE_COUNT):
        track_count, dim = int(8 * 100 ** rng.random()), rng.choice([24, 48, 128])
        visit_count = int(rng.integers(6, 30))
        visits = [
            [2] * (track_count // 2),
            rng.zipf(2, track_count // 2).clip(max=30).tolist(),
            [visit_count] * max(4, track_count // visit_count),
            [1] * track_count,
            [1] * track_count + [2] * (track_count // 12),
            [3] * max(20, track_count // 3),
        ][index % 6]
        identities = np.repeat(np.arange(len(visits)), visits)
        features = rng.normal(size=(len(visits), dim))[identities]
        features += rng.uniform(0.25, 0.9) * rng.normal(size=features.shape)
        if index % 6 == 5:
            uniforms = rng.uniform(0.8, 1.5) * rng.normal(size=(rng.integers(3, 20), dim))
            features += uniforms[identities % len(uniforms)]
        cameras = np.concatenate([np.resize(rng.permutation(4), size) for size in visits])
        tracks = Tracks(cameras, np.full((len(cameras), 2), np.nan))
        yield Site(l2_normalize(torch.from_numpy(features).float()), tracks, identities)


def compute_correct_fractions(dendrogram: Dendrogram, identities: np.ndarray) -> np.ndarray:
    """Return, for each merge, the fraction of its pairs of tracks that show one identity."""
    track_histograms = csr_array(
        (np.ones(len(identities)), (np.arange(len(identities)), identities))
    )
    histograms: list[csr_array] = []
    correct_counts = []
    for children, members in zip(dendrogram.children, dendrogram.members, strict=True):
        left, right = (
            histograms[child] if child >= 0 else track_histograms[[member]]
            for child, member in zip(children, members, strict=True)
        )
        correct_counts.append(left.multiply(right).sum())
        histograms.append(left + right)
    return np.array(correct_counts) / dendrogram.sizes.prod(1)


def fit_coefficients(galleries: list[Embeddings]) -> dict[str, float]:
    """Fit the logistic model. Sample weights grow sublinearly with merge and site size."""
    sites = [(site, _RANDOM_SITE_WEIGHT) for site in generate_random_sites()]
    combinations = product(galleries, _UNMATCHED_FRACTIONS, _IDENTITY_COUNTS)
    for seed, (gallery, unmatched_fraction, identity_count) in enumerate(combinations):
        sites += [
            (site, 1) for site in sample_sites(gallery, unmatched_fraction, identity_count, seed)
        ]
    samples = []
    for site, site_weight in sites:
        dendrogram, statistics = build_dendrogram(site.features, site.tracks)
        weights = np.sqrt(dendrogram.sizes.prod(1))
        weights *= site_weight * len(weights) ** 0.5 / max(weights.sum(), 1)
        targets = compute_correct_fractions(dendrogram, site.identities)
        samples.append((compute_predictors(dendrogram, statistics), targets, weights))
    predictors, targets, weights = map(np.concatenate, zip(*samples, strict=True))

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = predictors @ coefficients
        gradient = predictors.T @ (weights * (expit(logits) - targets))
        return weights @ (np.logaddexp(0, logits) - targets * logits), gradient

    result = minimize(compute_loss, np.zeros(len(COEFFICIENTS)), jac=True)
    return dict(zip(COEFFICIENTS, result.x.round(2).tolist(), strict=True))


def measure_links(site: Site) -> dict[str, float]:
    links = link_tracks(site.features, site.tracks)
    unlinked = compute_link_metrics(np.arange(len(site.tracks)), site.identities)
    return compute_link_metrics(links.labels, site.identities) | {
        "idf1_unlinked": unlinked["idf1"],
        "linked": links.is_linked.mean(),
        "estimated_precision": links.estimated_precision,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("galleries", nargs="+")
    parser.add_argument("--fit", action="store_true", help="print new coefficients")
    arguments = parser.parse_args()
    galleries = {path: Embeddings.load(path) for path in arguments.galleries}
    if arguments.fit:
        print(fit_coefficients(list(galleries.values())))
        return
    for (path, gallery), unmatched_fraction in product(galleries.items(), _UNMATCHED_FRACTIONS):
        for seed in range(_SEED_COUNT if unmatched_fraction else 1):
            sites = sample_sites(gallery, unmatched_fraction, None, seed)
            for name, site in zip(("unadapted", "adapted"), sites, strict=True):
                scores = (f"{key} {value:.3f}" for key, value in measure_links(site).items())
                print(
                    path, name, f"unmatched {unmatched_fraction} seed {seed}:", *scores, flush=True
                )


if __name__ == "__main__":
    main()
