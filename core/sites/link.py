"""`link`: groups a site's tracks into identities, and writes them as a table."""

import hashlib
import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from greyreid.core.data.hashes import add_content_hashes
from greyreid.core.data.output_tables import TABLE_OUTPUT, write_relabelled_rows
from greyreid.core.data.readers.csv_files import read_columns
from greyreid.core.data.readers.tables import resolve_paths
from greyreid.core.data.table import (
    DISTRACTOR,
    JUNK,
    MODEL_LABELLER,
    DataSet,
    ImageTable,
    encode_labels,
)
from greyreid.core.inference.model import Model, resolve_model
from greyreid.core.models.adapted import AdaptedEmbedder
from greyreid.core.report.pages import HTML_OUTPUT
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, hash_file
from greyreid.core.runtime.logs import get_logger
from greyreid.core.sites.features import TrackFeatures
from greyreid.core.sites.fitting import project_out_of_sample
from greyreid.core.sites.linking import DEFAULT_PRECISION, link_tracks
from greyreid.core.sites.metrics import compute_link_metrics
from greyreid.core.sites.review_page import write_review_page
from greyreid.core.sites.tracks import TrackedImages, read_site_rows
from greyreid.kernels.l2_norm import l2_normalize

logger = get_logger(__name__)

_IMAGES_PER_TRACK = 16
# Tracks of a single identity are mostly below this, and those of several identities above it.
_MIN_INTRACLASS_CORRELATION = 0.5


def link(
    model: Model | StrPath,
    data: StrPath,
    out: StrPath,
    threshold: float | None = None,
    html: StrPath | None = None,
    *,
    precision: float | None = None,
) -> dict[str, Any]:
    """Assign an identity to each track of `data`.

    Args:
        model: A model, or its directory.
        data: The dataset of tracks. Any identity labels are used only to exclude junk and to
            evaluate the result.
        out: The table to write: the rows of `data`, with model-labelled identities.
        threshold: The lowest score of a link. By default it is chosen for `precision`.
        html: A page to write, on which to review the links.
        precision: The target fraction of linked pairs of tracks that have the same true identity.

    Returns:
        The counts of `images`, `tracks`, `people` and `linked_tracks`, the `threshold` and the
        `estimated_precision`; if `data` has identities, also the pairwise `precision`, `recall`
        and `f1`, and `idf1`.

    Raises:
        UserError: No `threshold` is set, and the tracks may all have one identity.
    """
    _check_options(threshold, precision)
    _check_outputs(data, out, html)
    model, (rows, source) = resolve_model(model), read_site_rows(data)
    _check_outputs(source.root, out, html)
    source_identities = _read_identities(source, rows)
    keep_mask = source_identities != JUNK
    if not keep_mask.any():
        raise UserError(f"every image of {data} has the identity {JUNK}, which marks junk")
    site = TrackedImages.from_rows(rows[keep_mask])
    features, correlation = _embed_tracks(model, site)
    links = link_tracks(
        features, site.tracks, threshold, model.device, precision or DEFAULT_PRECISION
    )
    names = _make_identity_names(site, links.labels)
    is_mostly_unlinked = 2 * len(names) > len(site.tracks)
    if threshold is None and is_mostly_unlinked and correlation < _MIN_INTRACLASS_CORRELATION:
        raise UserError(
            f"the {len(site.tracks):,} tracks of {data} differ from each other little more than a "
            f"track's own images do (intraclass correlation {correlation:.2f}). They may all have "
            "one identity, so no threshold can be estimated; add tracks of other identities, or "
            "pass --threshold"
        )

    identities = source_identities.copy()
    identities[keep_mask] = names[links.labels[site.track_indices]]
    labelled_by = np.where(keep_mask, MODEL_LABELLER, rows.labelled_by)
    write_relabelled_rows(
        out, replace(rows, identities=identities, labelled_by=labelled_by), source
    )
    if html is not None:
        write_review_page(site, links, names, html)
    summary = {
        "images": len(site.rows),
        "tracks": len(site.tracks),
        "people": len(names),
        "linked_tracks": int(links.is_linked.sum()),
        "threshold": links.threshold,
        "estimated_precision": links.estimated_precision,
    }
    return summary | _score_links(site, links.labels, source_identities[keep_mask], source.layout)


def _check_options(threshold: float | None, precision: float | None) -> None:
    if threshold is not None and not -1 <= threshold <= 1:
        raise UserError(f"--threshold must be a similarity from -1 to 1, not {threshold}")
    if precision is not None and not 0 < precision < 1:
        raise UserError(f"the target --precision must be between 0 and 1, not {precision}")
    if threshold is not None and precision is not None:
        raise UserError("pass --threshold, or a target --precision that chooses it; not both")


def _check_outputs(data: StrPath, out: StrPath, html: StrPath | None) -> None:
    paths = [os.path.realpath(path) for path in (data, out, html) if path is not None]
    if len(set(paths)) < len(paths):
        raise UserError("--data, --out and --html must be different paths")
    TABLE_OUTPUT.validate_target(out)
    if html is not None:
        HTML_OUTPUT.validate_target(html)


def _read_identities(source: DataSet, rows: ImageTable) -> np.ndarray:
    """Return the identity that `source` lists for each of `rows`, or an empty string."""
    if source.layout != "table":
        return rows.identities
    try:
        columns = read_columns(source.root, "path", ["identity"]).columns
    except UserError as error:
        logger.warning(f"the table's identities are ignored: {error}")
        return rows.identities
    paths = resolve_paths(source.root, columns["path"])
    identities = dict(zip(paths, columns.get("identity", ()), strict=False))
    return np.array([identities.get(path, "") for path in rows.paths], object)


def _embed_tracks(model: Model, site: TrackedImages) -> tuple[Tensor, float]:
    """Return the tracks' unit features [T, D] and the images' intraclass correlation.

    An adapted model would confirm the pairs that it was fitted to. If it has seen any of these
    images, its projection is therefore replaced with cross-fitted ones.
    """
    is_in_sample = (
        isinstance(model.network, AdaptedEmbedder)
        and len(site.tracks) > 1
        and model.provenance.get_seen_mask(add_content_hashes(site.rows)).any()
    )
    if is_in_sample:
        logger.info("`adapt` has seen these tracks, so each is scored by a fit that leaves it out.")
        model = model.load_base_model()
    indices = site.select_rows(_IMAGES_PER_TRACK)
    features = TrackFeatures.from_paths(
        partial(model.embed, quiet=True), site.rows.paths[indices], site.track_indices[indices]
    )
    means = project_out_of_sample(features, site.tracks) if is_in_sample else features.means
    return l2_normalize(means), features.intraclass_correlation


def _make_identity_names(site: TrackedImages, labels: np.ndarray) -> np.ndarray:
    """Return a name for each label, such as `person-5f0c93a1d2e4-00001`, numbered in row order.

    The middle part is a digest of the tracks and their links, so two runs share a name only where
    it stands for the same tracks.
    """
    ranks = np.unique(labels[site.track_indices], return_index=True)[1].argsort().argsort()
    digest = hashlib.blake2b(ranks[labels[site.track_indices]].tobytes(), digest_size=6)
    for path in site.rows.paths[site.select_rows(1)]:
        digest.update(hash_file(path).encode())
    prefix, digit_count = f"person-{digest.hexdigest()}", max(5, len(str(len(ranks))))
    return np.array([f"{prefix}-{rank + 1:0{digit_count}}" for rank in ranks], object)


def _score_links(
    site: TrackedImages, labels: np.ndarray, identities: np.ndarray, layout: str
) -> dict[str, float]:
    """Compare the tracks' `labels` with the rows' `identities`, where any are confirmed."""
    is_labelled = (identities != "") & ~site.rows.is_model_labelled
    if layout == "Market-1501":
        is_labelled &= identities != DISTRACTOR
    if not is_labelled.any():
        return {}
    tracks, first_rows = np.unique(site.track_indices[is_labelled], return_index=True)
    return compute_link_metrics(
        labels[tracks], encode_labels(identities[is_labelled][first_rows])[0]
    )
