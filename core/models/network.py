"""The base classes of networks: their interface to training, inference and export."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from greyreid.core.config.schema import Architecture, Section
from greyreid.core.data.loading.pillow import Size
from greyreid.core.models.backbones.backbone import build_backbone
from greyreid.core.models.backbones.output import BackboneOutput
from greyreid.core.models.heads import pool_rows
from greyreid.kernels import Palette


class SerializableModule(nn.Module):
    """A module that a run can save as its model. `cls(spec, size)` must reconstruct it.

    Attributes:
        description: The model's type, as a noun phrase for error messages.
        spec_class: The class of `spec`.
        spec: The settings that determine the architecture.
        size: The input (height, width).
        palette: The colour space and normalisation of each input stream.
    """

    description: ClassVar[str]
    spec_class: ClassVar[type[Section]]
    spec: Section
    size: Size
    palette: Palette


class Embedder(SerializableModule):
    """A model that maps images to embeddings: a `Network` or an imported graph, adapted or not.

    Attributes:
        name: The model's name in messages and reports.
        widths: The embedding dimension of each branch, by name.
    """

    description = "a Re-ID model"
    name: str
    widths: dict[str, int]

    @property
    def torch_network(self) -> "Network | None":
        """The underlying PyTorch network, or None for an imported graph."""
        return None

    def forward(self, views: Sequence[Tensor], branches: Sequence[str] | None = None) -> Tensor:
        """Compute embeddings.

        Args:
            views: The normalised images, one [N, 3, H, W] tensor per stream.
            branches: The names of the branches to return. Defaults to all.

        Returns:
            The branches' features, concatenated to [N, D] and not L2-normalised.
        """
        raise NotImplementedError


class Network(Embedder):
    """Base class of trainable Re-ID networks: backbones, followed by named embedding branches.

    A subclass keeps this constructor's signature, sets `widths` and implements `describe`.

    Args:
        spec: The `model` settings.
        size: The input (height, width).
        pretrained: True to download the backbone's published weights, or the path of a checkpoint.

    Attributes:
        backbones: One backbone per stream, or a single one if `model.shared_backbone` is true.
        channels: The number of channels, C, of each feature map.
        second_stream: If set, the CUDA stream on which the second backbone runs concurrently.
    """

    spec_class = Architecture
    spec: Architecture
    second_stream: torch.cuda.Stream | None = None

    def __init__(self, spec: Architecture, size: Size, pretrained: bool | str = False) -> None:
        super().__init__()
        backbone_count = 1 if spec.shared_backbone else len(spec.streams)
        backbones = [build_backbone(spec, size, pretrained) for _ in range(backbone_count)]
        self.backbones = nn.ModuleList(backbones)
        mean, std = backbones[0].mean, backbones[0].std
        self.name, self.channels, self.size = spec.backbone, backbones[0].channels, size
        self.palette = Palette(spec.streams, mean, std, spec.grey_weights)
        # `spec` may be an instance of a subclass, whose training settings must not be stored.
        architecture = {name: getattr(spec, name) for name in Architecture.model_fields}
        self.spec = Architecture.model_validate(architecture | {"mean": mean, "std": std})

    @property
    def torch_network(self) -> "Network":
        """This network."""
        return self

    def disable_flip_average(self) -> None:
        """Stop averaging with the mirrored image in `forward`, which halves its cost."""
        self.spec = self.spec.model_copy(update={"flip_average": False})

    def extract_features(self, views: Sequence[Tensor]) -> list[BackboneOutput]:
        """Run the backbones, and return their patch and class tokens separately.

        Args:
            views: The normalised images, one [N, 3, H, W] tensor per stream.

        Returns:
            For each stream, `feature_map` [N, C, h, w] and `class_token` [N, C], in the dtype that
            the backbone produced. `class_token` is None unless `model.class_token` is true.
        """
        outputs = self._run_backbones(views)
        return outputs[0].split_batch(len(views)) if len(outputs) < len(views) else outputs

    def maps(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Compute the feature maps that `describe` takes.

        Args:
            views: The normalised images, one [N, 3, H, W] tensor per stream.

        Returns:
            Each stream's float32 feature map [N, C, h, w]. If `model.class_token` is true, the
            class token is added at every position.
        """
        return [feature_map.float() for feature_map in self._compute_merged_maps(views)]

    def compute_poolable_maps(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Compute a cheaper substitute for `maps`, for callers that only pool horizontal stripes.

        Args:
            views: The normalised images, one [N, 3, H, W] tensor per stream.

        Returns:
            Each map's float32 row means [N, C, h, 1] if pooling and fusion commute with averaging,
            which avoids converting full maps to float32. Otherwise the result of `maps`.
        """
        if self.spec.pooling != "mean" or self.spec.fusion == "product":
            return self.maps(views)
        return [pool_rows(feature_map) for feature_map in self._compute_merged_maps(views)]

    def describe(self, maps: list[Tensor]) -> dict[str, Tensor]:
        """Compute each branch's embedding, as used for retrieval.

        Args:
            maps: Each stream's feature map [N, C, h, w], from `maps`.

        Returns:
            Features [N, widths[name]] by branch name.
        """
        raise NotImplementedError

    def forward(self, views: Sequence[Tensor], branches: Sequence[str] | None = None) -> Tensor:
        if self.spec.flip_average:
            views = [torch.cat([view, view.flip(3)]) for view in views]
        branch_features = self.describe(self.maps(views))
        features = torch.cat([branch_features[name] for name in branches or self.widths], dim=1)
        return features.unflatten(0, (2, -1)).sum(0) if self.spec.flip_average else features

    def _compute_merged_maps(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Return each stream's feature map plus its class token, in the backbone's dtype."""
        maps = [output.merge_tokens() for output in self._run_backbones(views)]
        return list(maps[0].unflatten(0, (len(views), -1))) if len(maps) < len(views) else maps

    def _run_backbones(self, views: Sequence[Tensor]) -> list[BackboneOutput]:
        """Return one output per backbone. A shared backbone gets all views as one batch."""
        if len(self.backbones) < len(views):
            return [self.backbones[0](torch.cat(list(views)))]
        if self.second_stream is None:
            return [backbone(view) for backbone, view in zip(self.backbones, views, strict=True)]
        main_stream, side_stream = torch.cuda.current_stream(), self.second_stream
        side_stream.wait_stream(main_stream)
        first = self.backbones[0](views[0])
        with torch.cuda.stream(side_stream):
            second = self.backbones[1](views[1])
        main_stream.wait_stream(side_stream)
        # The allocator must not reuse these tensors' memory while the other stream reads it.
        views[1].record_stream(side_stream)
        for tensor in second:
            if tensor is not None:
                tensor.record_stream(main_stream)
        return [first, second]
