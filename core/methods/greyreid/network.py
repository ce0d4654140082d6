"""GreyReID's two-stream network (figure 5 of the paper), and its single-stream baseline."""

import torch
from torch import Tensor, nn

from greyreid.core.config.schema import Architecture
from greyreid.core.data.loading.pillow import Size
from greyreid.core.models.heads import EmbeddingHead, pool_stripes
from greyreid.core.models.network import Network
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError


class StreamNetwork(Network):
    """A network with one branch per stream.

    With `model.head=joint`, each branch pools its feature map globally, and two streams add a
    `joint` branch on their fused map. With `model.head=stripes`, each branch pools `model.parts`
    horizontal stripes.
    """

    def __init__(self, spec: Architecture, size: Size, pretrained: bool | str = False) -> None:
        names = _get_branch_names(spec)
        if spec.widths and len(spec.widths) != len(names):
            raise UserError(
                f"model.widths={list(spec.widths)} needs one number for each of {', '.join(names)}"
            )
        branch_dims = dict(zip(names, spec.widths, strict=False))
        if branch_dims.get("joint", 0) % spec.parts:
            raise UserError(
                f"the joint branch's dimension in model.widths, {branch_dims['joint']}, must be a "
                f"multiple of model.parts={spec.parts}"
            )
        super().__init__(spec, size, pretrained)
        self.stripe_count = spec.parts if spec.head == "stripes" else 1
        heads = {
            name: EmbeddingHead(self.channels * self.stripe_count, 1, branch_dims.get(name))
            for name in names[:2]
        }
        if "joint" in names:
            self.fusion = Fusion(spec, self.channels)
            joint_dim = branch_dims.get("joint")
            heads["joint"] = EmbeddingHead(self.fusion.channels, spec.parts, joint_dim)
        self.heads = nn.ModuleDict(heads)
        self.widths = {name: head.norm.num_features for name, head in heads.items()}

    def pool_maps(self, maps: list[Tensor]) -> list[Tensor]:
        """Pool the streams' `maps` [N, C, h, w] to one tensor [N, parts × C] per branch."""
        pooled = [pool_stripes(x, self.stripe_count, self.spec.pooling) for x in maps]
        if "joint" in self.heads:
            pooled.append(self.fusion(*maps))
        return [vectors.flatten(1) for vectors in pooled]

    def apply_heads(self, pooled: list[Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Map each branch's `pooled` vectors to its features [N, D] before and after BatchNorm."""
        return {name: self.heads[name](x) for name, x in zip(self.widths, pooled, strict=True)}

    def apply_heads_globally(self, maps: list[Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Pool this rank's `maps`, and return the heads' outputs for the global batch.

        The heads are cheap, so every rank runs them on all samples. One all-gather thus makes both
        their BatchNorm statistics and the losses global.
        """
        pooled = self.pool_maps(maps)
        gathered = ranks.gather(torch.cat(pooled, dim=1))
        return self.apply_heads(list(gathered.split([x.shape[1] for x in pooled], dim=1)))

    def describe(self, maps: list[Tensor]) -> dict[str, Tensor]:
        outputs = self.apply_heads(self.pool_maps(maps))
        return {name: after_norm for name, (_, after_norm) in outputs.items()}


class Fusion(nn.Module):
    """Fuses two feature maps by `model.fusion` (table 14 of the paper), and pools the result."""

    def __init__(self, spec: Architecture, channels: int) -> None:
        super().__init__()
        self.mode, self.part_count, self.pooling = spec.fusion, spec.parts, spec.pooling
        self.channels = 2 * channels if self.mode.startswith("concat") else channels
        self.has_gate = self.mode in ("concat-se", "adaptive")
        if self.has_gate:
            hidden_dim = max(channels // 8, 4)
            output_dim = 2 if self.mode == "adaptive" else self.channels
            self.gate = nn.Sequential(
                nn.Linear(2 * channels, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, output_dim)
            )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Map `first` and `second`, each [N, C, h, w], to [N, part_count, self.channels]."""
        gate_input = None
        if self.has_gate:
            gate_input = torch.cat([x.mean((2, 3)) for x in (first, second)], 1)
        if self.pooling == "mean" and self.mode != "product":
            # Averaging commutes with these fusions, so the fused map need not be materialised.
            pooled = [pool_stripes(x, self.part_count).transpose(1, 2) for x in (first, second)]
            first, second = (x[..., None] for x in pooled)
            return self._fuse_maps(first, second, gate_input)[..., 0].transpose(1, 2)
        fused = self._fuse_maps(first, second, gate_input)
        return pool_stripes(fused, self.part_count, self.pooling)

    def _fuse_maps(self, first: Tensor, second: Tensor, gate_input: Tensor | None) -> Tensor:
        match self.mode:
            case "sum":
                return first + second
            case "product":
                return first * second
            case "concat":
                return torch.cat([first, second], dim=1)
            case "concat-se":
                concatenated = torch.cat([first, second], dim=1)
                return concatenated * self.gate(gate_input).sigmoid()[..., None, None]
            case "adaptive":
                weights = self.gate(gate_input).softmax(1)[..., None, None]
                return weights[:, :1] * first + weights[:, 1:] * second


def _get_branch_names(spec: Architecture) -> list[str]:
    names: list[str] = list(spec.streams)
    if len(names) == 2:
        if names[0] == names[1]:
            names[1] += "2"
        if spec.head == "joint":
            names.append("joint")
    return names
