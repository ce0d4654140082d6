"""Each round links the tracks with the current model, then trains it on those pseudo-labels."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from greyreid.core.data.run_table import is_run_table
from greyreid.core.data.sampler import BatchSpec, PKSampler
from greyreid.core.data.table import DataSet, ImageTable, encode_labels, group_rows_by_code
from greyreid.core.methods.greyreid.method import GreyReID
from greyreid.core.methods.method import EmbedFunction, RoundState
from greyreid.core.methods.self_train.classifier import PseudoIdentities, TrackClassifier
from greyreid.core.methods.self_train.settings import SelfTrainConfig
from greyreid.core.runtime.logs import get_logger
from greyreid.core.sites.features import TrackFeatures
from greyreid.core.sites.fitting import project_out_of_sample
from greyreid.core.sites.linking import link_tracks
from greyreid.core.sites.tracks import TrackedImages, deduplicate_track_names

logger = get_logger(__name__)

_LINK_PRECISION = 0.8  # below `link`'s: training gains from recall, and tolerates some label noise
_LABELS_KEY = "people"  # the pseudo-labels' name in checkpoints


class SelfTrain(GreyReID):
    """GreyReID's losses on pseudo-identities, in `self_train.rounds` rounds."""

    settings = SelfTrainConfig
    needs_identities = False
    replayable = True

    config: SelfTrainConfig

    @classmethod
    def add_labels(
        cls, config: Any, sources: list[DataSet]
    ) -> tuple[list[ImageTable], dict[str, str]]:
        """Rename tracks whose number a tracker reused. A run's own table is already final."""
        tables = [
            s.train if is_run_table(s.root) else deduplicate_track_names(s.train) for s in sources
        ]
        return tables, {}

    def __init__(
        self, config: SelfTrainConfig, train: ImageTable, device: torch.device, fresh: bool
    ) -> None:
        self.site = TrackedImages.from_unique_tracks(train)
        super().__init__(config, self.site.rows, device, fresh)
        self.steps_per_round = -(-config.train.steps // config.self_train.rounds)

    def build_classifier(self, embedding_dim: int) -> TrackClassifier:
        return TrackClassifier(
            embedding_dim, len(self.site.tracks), self.config.loss.label_smoothing
        )

    def start_round(self, step: int, embed: EmbedFunction) -> RoundState:
        """Return each track's pseudo-label [T]. Tracks are linked only within a dataset."""
        pseudo_labels = np.full(len(self.site.tracks), -1)
        for rows in group_rows_by_code(encode_labels(self.train.sources)[0]):
            source = TrackedImages.from_unique_tracks(self.train[rows])
            source_labels = self._cluster_tracks(source, embed)[source.track_indices]
            pseudo_labels[self.site.track_indices[rows]] = pseudo_labels.max() + 1 + source_labels
        logger.info(
            f"After step {step}, linked {len(pseudo_labels):,} tracks into "
            f"{pseudo_labels.max() + 1:,} pseudo-identities."
        )
        return {_LABELS_KEY: pseudo_labels}

    def enter_round(self, state: RoundState) -> None:
        super().enter_round(state)
        pseudo_labels, batch = state[_LABELS_KEY], self.config.batch
        for classifier in self.classifiers.values():
            assert isinstance(classifier, TrackClassifier)
            classifier.pseudo_identities = PseudoIdentities(
                pseudo_labels, self.site.tracks.cameras, self.device
            )
        self._image_labels = pseudo_labels[self.site.track_indices]
        # With too few pseudo-identities to fill a batch, sample by track and keep the labels.
        has_enough_identities = pseudo_labels.max() + 1 >= batch.identities
        sampling_labels = self._image_labels if has_enough_identities else self.site.track_indices
        self.sampler = PKSampler(self.train, batch, self.config.seed, sampling_labels)

    def plan(self, step: int) -> BatchSpec:
        identities = self._image_labels[self.sampler(step).ravel()]
        return replace(super().plan(step), labels={"identity": identities})

    def _cluster_tracks(self, site: TrackedImages, embed: EmbedFunction) -> np.ndarray:
        """Return a pseudo-label for each track of `site`, as `adapt` and then `link` would."""
        if len(site.tracks) < 2:
            return np.zeros(1, int)
        rows = site.select_rows(self.config.self_train.images_per_track)
        features = TrackFeatures.from_images(
            torch.from_numpy(embed(site.rows.paths[rows])),
            torch.from_numpy(site.track_indices[rows]),
        )
        projected = project_out_of_sample(features, site.tracks)
        return link_tracks(projected, site.tracks, None, self.device, _LINK_PRECISION).labels
