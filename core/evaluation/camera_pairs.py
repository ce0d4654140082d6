"""Retrieval metrics for each ordered pair of cameras."""

from dataclasses import dataclass

import numpy as np
import torch

from greyreid.core.data.ground_truth import GroundTruth
from greyreid.core.data.table import JUNK
from greyreid.core.evaluation.evaluator import score_embeddings
from greyreid.core.evaluation.intervals import compute_wilson_interval
from greyreid.core.gallery.embeddings import Embeddings


@dataclass(frozen=True)
class CameraPair:
    """The metrics of the queries from one camera, in a gallery of one other camera."""

    query_camera: str
    gallery_camera: str
    rank1: float
    mean_ap: float
    identity_count: int

    @property
    def rank1_upper_bound(self) -> float:
        """Ranking by this keeps a pair with few identities from being the weakest by chance."""
        return compute_wilson_interval(self.rank1, self.identity_count)[1]


def score_camera_pairs(
    query: Embeddings, gallery: Embeddings, device: torch.device
) -> dict[tuple[str, str], CameraPair]:
    """Return the metrics of each (query camera, gallery camera) that has a true match."""
    pairs = {}
    gallery = gallery.select_rows(gallery.labels.identities != JUNK)
    for gallery_camera in set(gallery.labels.cameras):
        camera_gallery = gallery.select_rows(gallery.labels.cameras == gallery_camera)
        queries = query.select_rows(query.labels.cameras != gallery_camera)
        if not len(queries):
            continue
        queries = queries.select_rows(
            GroundTruth(queries.labels, camera_gallery.labels).count_true_matches() > 0
        )
        if not len(queries):
            continue
        metrics = score_embeddings(queries, camera_gallery, device=device)
        for query_camera in set(queries.labels.cameras):
            mask = queries.labels.cameras == query_camera
            pairs[query_camera, gallery_camera] = CameraPair(
                query_camera,
                gallery_camera,
                rank1=float(np.mean(metrics.first_match_rank[mask] == 1)),
                mean_ap=float(metrics.average_precision[mask].mean()),
                identity_count=len(set(queries.labels.identities[mask])),
            )
    return dict(sorted(pairs.items()))
