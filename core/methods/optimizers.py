"""Optimisers, their parameter groups and their learning-rate schedules."""

import math
from collections import defaultdict

import torch
from timm.models import group_parameters
from torch import Tensor, nn

from greyreid.core.config.schema import Config, OptimizerConfig
from greyreid.core.models.backbones.backbone import Backbone, find_backbones

# Each optimiser's per-parameter state. Zeroed state is equivalent to no state.
STATE_KEYS = {"sgd": ("momentum_buffer",), "adamw": ("exp_avg", "exp_avg_sq")}


def freeze_early_layers(backbone: Backbone, config: Config) -> None:
    """Freeze the first `optimizer.freeze` of the layers, unless they are randomly initialised."""
    if not (config.model.is_pretrained and config.optimizer.freeze):
        return
    layers = _group_by_layer(backbone)
    for layer in layers[: int(config.optimizer.freeze * len(layers))]:
        for weight in layer:
            weight.requires_grad_(False)


def build_optimizer(
    module: nn.Module, config: Config, optimizer_config: OptimizerConfig | None = None
) -> torch.optim.Optimizer:
    """Return a fused optimiser for the trainable parameters of `module`.

    The settings are `optimizer_config`, or else `config.optimizer`. A backbone's last layer uses
    `lr`; in a pretrained backbone, each earlier layer uses `layer_decay` times the next one's. Its
    norms and biases use `norm_lr`, if that is set. Parameters outside backbones use `head_lr`.
    Each group stores its base learning rate as `initial_lr`.
    """
    settings = optimizer_config or config.optimizer
    layer_decay = settings.layer_decay if config.model.is_pretrained else 1
    learning_rates: dict[Tensor, float] = {}
    no_decay_weights: set[Tensor] = set()  # position embeddings and class tokens
    for backbone in find_backbones(module):
        for depth, layer in enumerate(reversed(_group_by_layer(backbone))):
            learning_rates |= dict.fromkeys(layer, settings.lr * layer_decay**depth)
        if settings.norm_lr is not None:
            learning_rates |= {w: settings.norm_lr for w in backbone.parameters() if w.ndim == 1}
        no_decay_names: set[str] = getattr(backbone.body, "no_weight_decay", set)()
        no_decay_weights |= {w for n, w in backbone.body.named_parameters() if n in no_decay_names}

    head_lr = settings.lr if settings.head_lr is None else settings.head_lr
    grouped_weights = defaultdict(list)
    for weight in module.parameters():
        if weight.requires_grad:
            has_decay = settings.decay_norms or (weight.ndim > 1 and weight not in no_decay_weights)
            weight_decay = settings.weight_decay if has_decay else 0.0
            grouped_weights[learning_rates.get(weight, head_lr), weight_decay].append(weight)
    groups = [
        {"params": weights, "lr": lr, "initial_lr": lr, "weight_decay": weight_decay}
        for (lr, weight_decay), weights in grouped_weights.items()
    ]
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(
        groups, momentum=settings.momentum, nesterov=settings.nesterov, fused=True
    )


def get_lr_multiplier(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Return the fraction of the base learning rate at `step`, counted from 0, of `total_steps`."""
    warmup_steps = round(config.warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    match config.schedule:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "steps":
            return 0.1 ** sum(step >= max(1, round(m * total_steps)) for m in config.milestones)


def _group_by_layer(backbone: Backbone) -> list[list[Tensor]]:
    """Return the weights of the stem and of each block. A model outside timm is one group."""
    body = backbone.body
    if not callable(matcher := getattr(body, "group_matcher", None)):
        return [list(body.parameters())]
    return list(group_parameters(body, matcher(coarse=False), return_values=True).values())
