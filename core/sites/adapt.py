"""`adapt`: fits a projection of a model's features to a site's unlabelled tracks."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from greyreid.core.data.hashes import add_content_hashes, require_readable
from greyreid.core.data.provenance import Provenance
from greyreid.core.inference.model import Device, Model, Precision
from greyreid.core.models.network import Embedder
from greyreid.core.models.storage import StoredModel, save_model
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import require_empty_directory
from greyreid.core.sites.features import TrackFeatures
from greyreid.core.sites.fitting import ProjectionFit, fit_projection
from greyreid.core.sites.tracks import TrackedImages, read_site_rows

logger = get_logger(__name__)

# A larger sample takes longer and barely changes the projection.
_MAX_TRACKS, _TARGET_IMAGE_COUNT = 16_384, 8192
_MIN_STRENGTH = 0.5  # a weaker step of the fit is reported


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`.

    Attributes:
        images: The number of images that the projection was fitted to.
        tracks: The number of their tracks.
        cameras: The number of their cameras.
        linked_tracks: The number of those tracks that have a likely match.
        limits: A sentence for each property of the data that weakened the adaptation.
    """

    images: int
    tracks: int
    cameras: int
    linked_tracks: int
    limits: list[str]


def adapt(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    device: Device = None,
    precision: Precision = "auto",
    trust_code: bool = False,
) -> Adaptation:
    """Adapt a model to a site without labels, by fitting a linear projection of its features.

    Args:
        model: A run directory or a model directory. An existing projection is replaced.
        data: The site's tracks. Their identities are not read.
        out: The model directory to write. It must be absent or empty.
        device: The device to embed on; by default a GPU, if there is one.
        precision: `auto` for the fastest precision whose features agree with fp32, or `fp32`.
        trust_code: Whether to import a network class that greyreid does not ship.

    Returns:
        The numbers of images, tracks and cameras that were used, and the reasons why any step was
        weakened.

    Raises:
        UserError: `data` has only one track, or a sampled image is unreadable.
    """
    require_empty_directory(Path(out))
    stored = StoredModel.from_directory(model)
    site = TrackedImages.from_rows(read_site_rows(data, training_only=True)[0])
    site = site.sample_tracks(_MAX_TRACKS, _TARGET_IMAGE_COUNT)
    if len(site.tracks) < 2:
        raise UserError(f"{data} has only one track; `adapt` needs at least 2")
    network = stored.load_network(Embedder, trust_code)
    if stored.is_adapted:
        logger.info(f"{model} is already adapted; the new projection replaces its current one.")
    require_readable(rows := add_content_hashes(site.rows))
    embed = partial(Model(network, device, precision=precision).embed, quiet=True)
    fit = fit_projection(
        TrackFeatures.from_paths(embed, rows.paths, site.track_indices), site.tracks
    )
    provenance = stored.load_provenance().replace_adaptation(Provenance.from_tables(rows))
    save_model(Path(out), network, stored.load_weights(), provenance, fit.projection)

    track_count, camera_count = len(site.tracks), len(np.unique(site.tracks.cameras))
    limits = _list_limits(fit, track_count, camera_count)
    return Adaptation(len(rows), track_count, camera_count, fit.linked_track_count, limits)


def _list_limits(fit: ProjectionFit, track_count: int, camera_count: int) -> list[str]:
    """Return a message for each step of `fit` that the data weakened."""
    limits = []
    if fit.novelty < _MIN_STRENGTH:
        limits.append("the domain shift to this site is small, so the features change little")
    if camera_count == 1:
        limits.append("there is one camera, so no difference between cameras can be removed")
    if fit.camera_axis_count < _MIN_STRENGTH * (camera_count - 1):
        limits.append(
            f"the {camera_count:,} cameras differ significantly in {fit.camera_axis_count:,} "
            "feature directions, and only those are removed"
        )
    if fit.track_strength < _MIN_STRENGTH:
        limits.append(
            f"only {fit.multi_image_track_count:,} tracks have several images, so the correction "
            f"for variation within tracks has {fit.track_strength:.0%} of its full strength"
        )
    linked_fraction = fit.linked_track_count / track_count
    if camera_count > 1 and min(fit.pair_strength, 2 * linked_fraction) < _MIN_STRENGTH:
        limits.append(
            f"{fit.linked_track_count:,} of {track_count:,} tracks have a likely match, so the "
            "correction for variation between an identity's tracks is weak; add more tracks of "
            "identities that pass several cameras"
        )
    return limits
