"""Distillation: a student learns to reproduce its teachers' features for the same pixels."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core.data.loading.source import decode_batches
from greyreid.core.data.sampler import BatchSpec
from greyreid.core.data.table import ImageTable
from greyreid.core.methods.batches import get_compute_dtype
from greyreid.core.methods.distill.mixing import mix_images, sample_mixing
from greyreid.core.methods.distill.settings import DistillConfig
from greyreid.core.methods.distill.teachers import TeacherEnsemble
from greyreid.core.methods.frozen import Frozen
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.methods.method import Batch, Method, Phase
from greyreid.core.runtime import ranks
from greyreid.kernels import make_views
from greyreid.kernels.l2_norm import l2_normalize

_PCA_IMAGE_COUNT = 2048
_PCA_BATCH_SIZE = 64
_MAX_CACHED_IMAGES = 2**18  # whose teacher features stay on the device


class Distill(Method):
    """Trains on each batch `distill.passes` times, mirrored on odd passes.

    The teachers cost several times as much as the student, so their features are cached. To bound
    the cache, the batches are divided into blocks; all passes over one block precede the next.
    """

    settings = DistillConfig
    needs_identities = False
    max_zero_stage = 2

    config: DistillConfig
    network: StreamNetwork

    def __init__(
        self, config: DistillConfig, train: ImageTable, device: torch.device, fresh: bool
    ) -> None:
        super().__init__(config, train, device, fresh)
        members = [
            Frozen(model, device, config.model.trust_code, flip=False)
            for model in config.distill.teacher
        ]
        self.network = self.build(StreamNetwork)
        self.teachers = TeacherEnsemble(members, sum(self.network.widths.values()))
        if fresh:
            self._fit_teacher_projection()
        modules: dict[str, nn.Module] = {"network": self.network, "teachers": self.teachers}
        self.phases = [Phase("distill", modules, self.losses)]
        passes = config.distill.passes
        block_count = -(-config.train.steps * config.batch.size // (passes * _MAX_CACHED_IMAGES))
        self._batches_per_block = -(-config.train.steps // (passes * block_count))
        # Maps a position within the block to (batch index, teacher features).
        self._feature_cache: dict[int, tuple[int, Tensor]] = {}

    def locate_batch(self, step: int) -> tuple[int, int]:
        """Return the index of the batch used at `step`, and the index of the pass over it."""
        total_passes, position = divmod(step, self._batches_per_block)
        block_index, pass_index = divmod(total_passes, self.config.distill.passes)
        return block_index * self._batches_per_block + position, pass_index

    def plan(self, step: int) -> BatchSpec:
        """Return the batch of `step`, with the mixing parameters as its labels."""
        config, (batch_index, _) = self.config, self.locate_batch(step)
        rng = np.random.default_rng([config.seed, 3, batch_index])
        mixing = sample_mixing(rng, config.batch, config.data.size[0], config.distill)
        return replace(super().plan(batch_index), labels=mixing)

    def mix_batch(self, batch: Batch) -> Batch:
        """Mix each image with one of the next identity in the global batch."""
        partners = ranks.gather(batch.images).roll(-self.config.batch.instances, 0)
        mixing = {name: ranks.share(values) for name, values in batch.labels.items()}
        images = mix_images(batch.images, ranks.share(partners), **mixing)
        views = make_views(images, self.network.palette, batch.augmentation, batch.views[0].dtype)
        return replace(batch, views=views, images=images)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        batch, (batch_index, pass_index) = self.mix_batch(batch), self.locate_batch(batch.step)
        cache, position = self._feature_cache, batch_index % self._batches_per_block
        if position not in cache or cache[position][0] != batch_index:
            cache[position] = batch_index, ranks.gather(self.teachers(batch))
        views = [view.flip(3) for view in batch.views] if pass_index % 2 else batch.views
        branches = self.network.apply_heads_globally(self.network.compute_poolable_maps(views))
        student_features = l2_normalize(torch.cat([post_bn for _, post_bn in branches.values()], 1))
        return self.losses_of(student_features, cache[position][1])

    def losses_of(self, student_features: Tensor, teacher_features: Tensor) -> dict[str, Tensor]:
        """Compare two sets of L2-normalised features [N, D].

        `feature` is their mean cosine distance. `similarity` is the KL divergence between their
        softmax distributions over each image's similarities to the other images.
        """
        config = self.config.distill
        diagonal_mask = 1e4 * torch.eye(len(student_features), device=student_features.device)
        student_log_probs, teacher_log_probs = (
            (features @ features.T / config.temperature - diagonal_mask).log_softmax(1)
            for features in (student_features, teacher_features)
        )
        divergence = F.kl_div(
            student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True
        )
        cosine_distance = 1 - (student_features * teacher_features).sum(1).mean()
        return {
            "feature": config.feature_weight * cosine_distance,
            "similarity": config.similarity_weight * divergence,
        }

    def _fit_teacher_projection(self) -> None:
        config = self.config
        rng = np.random.default_rng([config.seed, 4])
        paths = rng.permutation(self.train.paths)[:_PCA_IMAGE_COUNT]
        batches = (
            paths[start : start + _PCA_BATCH_SIZE].tolist()
            for start in range(0, len(paths), _PCA_BATCH_SIZE)
        )
        self.teachers.fit_projection(
            decode_batches(batches, config.data.size, self.device, "pillow"),
            get_compute_dtype(config, self.device),
        )
