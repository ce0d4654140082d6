"""Out-of-sample features of the identities that an adapted model's projection was fitted on.

The identities are split into folds. Each fold is embedded with a projection that is refitted to
the images of `adapt` without that fold. A projection only rescales directions of the base model's
feature space, so the features of different folds stay comparable.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.confirmation import find_unconfirmed_identities
from greyreid.core.data.hashes import encode_signatures, find_copies
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.evaluation.leakage import has_test_split
from greyreid.core.inference.model import Model
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.progress import show_progress
from greyreid.core.sites.features import TrackFeatures
from greyreid.core.sites.fitting import fit_projection
from greyreid.core.sites.tracks import TrackedImages, deduplicate_track_names
from greyreid.kernels.l2_norm import l2_normalize

logger = get_logger(__name__)

_FOLD_COUNT = 5
# Of the images of `adapt`. A projection that is fitted to far fewer has other thresholds.
_MIN_COVERAGE = 0.5


def needs_cross_validation(data: DataSet, provenance: Provenance) -> bool:
    """Return whether `adapt` saw part of the test split of `data` or, if it has none, most of the
    identities that could be scored. `data` must have content hashes."""
    rows = (
        ImageTable.concat_rows([data.query, data.gallery]) if has_test_split(data) else data.train
    )
    excluded = provenance.drop_adaptation().find_seen_identities(
        rows
    ) | find_unconfirmed_identities(rows)
    eligible = set(rows.identities) - excluded
    adapted_count = len(provenance.find_seen_identities(rows) & eligible)
    return adapted_count > (0 if has_test_split(data) else len(eligible) / 2)


@dataclass(frozen=True)
class CrossValidation:
    """Refits the projection of `model` to `fitting_rows`, which are the images of `adapt`."""

    model: Model
    fitting_rows: ImageTable

    @classmethod
    def from_data(cls, model: Model, data: DataSet) -> Self | None:
        """Find the images of `adapt` in `data`, by content hash; return None if too few match.

        Fitting uses no identities, so junk and model-labelled rows count too.
        """
        rows = deduplicate_track_names(ImageTable.concat_rows([*data.splits.values(), data.junk]))
        matches = find_copies(model.provenance.adaptation, encode_signatures(rows.digests))
        if np.mean(matches >= 0) < _MIN_COVERAGE:
            return None
        return cls(model, rows[np.unique(matches[matches >= 0])])

    def embed_rows(self, rows: ImageTable) -> Tensor:
        """Return normalised features [N, D] of `rows`, each from a fit without its identity."""
        identities = sorted(set(rows.identities))
        fold_count = min(_FOLD_COUNT, len(identities))
        logger.info(
            "They are unseen only by the base model, so the projection of `adapt` is refitted "
            f"{fold_count} times, each time without the identities that it embeds."
        )
        paths, path_indices = np.unique(
            np.concatenate([rows.paths, self.fitting_rows.paths]), return_inverse=True
        )
        base_features = torch.from_numpy(self.model.load_base_model().embed(paths))
        features, fitting_features = (
            base_features[indices] for indices in np.split(path_indices, [len(rows)])
        )
        shuffled = np.random.default_rng(0).permutation(np.array(identities, object))
        folds = np.array_split(shuffled, fold_count)
        for fold in show_progress(folds, "cross-validating", unit=" folds", leave=False):
            is_fitted = ~self.fitting_rows.get_identity_mask(fold)
            site = TrackedImages.from_unique_tracks(self.fitting_rows[is_fitted])
            if len(site.tracks) < 2:
                raise UserError(
                    f"cross-validation leaves {len(site.tracks)} tracks to refit the projection "
                    "to, and needs at least 2; adapt and calibrate on more identities"
                )
            track_indices = torch.from_numpy(site.track_indices)
            track_features = TrackFeatures.from_images(fitting_features[is_fitted], track_indices)
            fit = fit_projection(track_features, site.tracks)
            is_held_out = rows.get_identity_mask(fold)
            features[is_held_out] = l2_normalize(fit.projection(features[is_held_out]))
        return features
