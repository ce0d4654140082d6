"""GreyReID (Qi et al.): cross-entropy + λ · triplet on each branch and on their concatenation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core.config.schema import Config, LossConfig
from greyreid.core.data.table import ImageTable
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.methods.method import Batch, Method, Phase
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError
from greyreid.kernels import branch_triplets
from greyreid.kernels.l2_norm import l2_normalize


class GreyReID(Method):
    """Trains a `StreamNetwork`. To add a loss, override `losses_of`.

    Attributes:
        margins: The triplet margin of each supervised branch. `global` is their concatenation.
        classifiers: The identity classifier of each supervised branch.
    """

    network: StreamNetwork
    replayable = True

    def __init__(
        self, config: Config, train: ImageTable, device: torch.device, fresh: bool
    ) -> None:
        super().__init__(config, train, device, fresh)
        self.network = self.build(StreamNetwork)
        loss, branch_dims = config.loss, dict(self.network.widths)
        if len(branch_dims) > 1:
            branch_dims["global"] = sum(branch_dims.values())
        margins = dict(zip(branch_dims, loss.get_margins(list(branch_dims)), strict=True))
        self.margins = {
            name: margin
            for name, margin in margins.items()
            if (loss.global_loss if name == "global" else loss.branch_losses)
        }
        if not self.margins or not (loss.cross_entropy_weight or loss.triplet_weight):
            raise UserError(
                "the `loss` settings disable every loss; set loss.cross_entropy_weight or "
                "loss.triplet_weight above 0, and enable loss.branch_losses (or loss.global_loss, "
                "if there are several branches)"
            )
        self.classifiers = nn.ModuleDict()
        if loss.cross_entropy_weight:
            for name in self.margins:
                self.classifiers[name] = self.build_classifier(branch_dims[name])
        modules = {"network": self.network, "classifiers": self.classifiers}
        self.phases = [Phase("reid", modules, self.losses)]

    def build_classifier(self, embedding_dim: int) -> nn.Module:
        """Return a module that maps features [n, embedding_dim] and labels [n] to a loss."""
        return Classifier(embedding_dim, self.identity_count, self.config.loss)

    def compute_features(self, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each branch's features [N, D] for the global batch, before and after BatchNorm."""
        features = self.network.apply_heads_globally(
            self.network.compute_poolable_maps(batch.views)
        )
        if "global" in self.margins:
            pre_bn, post_bn = zip(*features.values(), strict=True)
            features["global"] = torch.cat(pre_bn, dim=1), torch.cat(post_bn, dim=1)
        return features

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the named losses of `batch`."""
        return self.losses_of(self.compute_features(batch), batch.labels["identity"])

    def losses_of(
        self, features: dict[str, tuple[Tensor, Tensor]], identities: Tensor
    ) -> dict[str, Tensor]:
        """Compute each branch's cross-entropy and triplet loss: equation 5 of the GreyReID paper.

        Args:
            features: Each branch's features [N, D] for the global batch, before and after
                BatchNorm.
            identities: The labels [N] of the global batch.

        Returns:
            The weighted scalars `cross_entropy/BRANCH` and `triplet/BRANCH`.
        """
        loss, loss_dict = self.config.loss, {}
        for name, classifier in self.classifiers.items():
            value = classifier(ranks.share(features[name][1]), ranks.share(identities))
            loss_dict[f"cross_entropy/{name}"] = _apply_weight(value, loss.cross_entropy_weight)
        if loss.triplet_weight:
            feature_index = 0 if loss.triplet_on == "fc" else 1  # before or after BatchNorm
            triplet_features = [features[name][feature_index] for name in self.margins]
            if loss.triplet_on == "unit":
                triplet_features = [l2_normalize(x) for x in triplet_features]
            triplets = branch_triplets(triplet_features, identities, list(self.margins.values()))
            triplets = _apply_weight(triplets, loss.triplet_weight)
            for name, value in zip(self.margins, triplets, strict=True):
                loss_dict[f"triplet/{name}"] = value
        return loss_dict


def _apply_weight(value: Tensor, weight: float) -> Tensor:
    return value if weight == 1 else weight * value  # saves a kernel launch


class Classifier(nn.Module):
    """A linear classifier without bias, and its cross-entropy over identities (equation 2)."""

    def __init__(self, embedding_dim: int, identity_count: int, loss: LossConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(identity_count, embedding_dim) * 1e-3)
        self.loss = loss

    def forward(self, features: Tensor, identities: Tensor) -> Tensor:
        """Return the mean cross-entropy of `features` [n, D] with the labels `identities` [n]."""
        logits = F.linear(features, self.weight)
        return F.cross_entropy(logits, identities, label_smoothing=self.loss.label_smoothing)
