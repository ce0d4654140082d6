"""Upgrade settings that an earlier release stored, without consulting the current defaults.

Settings are stored in a run's `run.json`, in resolved recipes (`config.yaml`, `best.yaml`) and in
a model's `spec`. Each lists every setting that its release had, so a missing key was added later.
It takes its **pinned value**: the one that reproduces the behaviour of earlier releases.

- To add a setting, list it under `added` with its pinned value. Never edit a released entry.
- To change a default, or to add one that differs from the pinned value, list it under
  `changed_defaults`.
- To change what a value means, add a new setting instead.

A method declares the `MIGRATIONS` of its sections in its `settings.py`.
`tests/core/config/test_migrations.py` fails if the schema and the migrations disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from greyreid.core.config.flat_settings import (
    Settings,
    get_defaults,
    is_unused,
    merge_settings,
    validate_settings,
)
from greyreid.core.config.registry import (
    collect_declarations,
    get_builtin_config_class,
    get_builtin_methods,
)
from greyreid.core.config.schema import Config, Section, is_within
from greyreid.core.config.secrets import strip_secrets


@dataclass(frozen=True)
class Migration:
    """The changes that one release made to the settings.

    Attributes:
        release: The release's version.
        added: The pinned JSON value of each new setting, by dotted key.
        changed_defaults: The new default of each setting whose default changed.
    """

    release: str
    added: Mapping[str, Any] = field(default_factory=dict)
    changed_defaults: Mapping[str, Any] = field(default_factory=dict)


_INITIAL_SETTINGS: Settings = {
    "method": "greyreid",
    "seed": 0,
    "data.size": [384, 128],
    "data.val_fraction": 0.0,
    "data.test_fraction": 0.2,
    "data.split_seed": 0,
    "data.use_test": True,
    "data.max_per_track": None,
    "data.decoder": "auto",
    "batch.identities": 32,
    "batch.instances": 4,
    "augment.flip": 0.5,
    "augment.shift": 0.0,
    "augment.erase": 0.5,
    "augment.grey": 0.0,
    "model.backbone": "resnet50.tv_in1k",
    "model.last_stride": 1,
    "model.mean": None,
    "model.std": None,
    "model.streams": ["rgb", "grey"],
    "model.grey_weights": [0.299, 0.587, 0.114],
    "model.widths": [512, 256, 512],
    "model.parts": 2,
    "model.fusion": "sum",
    "model.pooling": "mean",
    "model.flip_average": False,
    "model.pretrained": True,
    "model.init": None,
    "loss.cross_entropy_weight": 1.0,
    "loss.triplet_weight": 1.0,
    "loss.margin": 0.3,
    "loss.triplet_on": "unit",
    "loss.label_smoothing": 0.0,
    "loss.branch_losses": True,
    "loss.global_loss": True,
    "optimizer.name": "sgd",
    "optimizer.lr": 0.01,
    "optimizer.head_lr": None,
    "optimizer.momentum": 0.9,
    "optimizer.nesterov": False,
    "optimizer.weight_decay": 0.0005,
    "optimizer.schedule": "steps",
    "optimizer.milestones": [1 / 3, 2 / 3],
    "optimizer.warmup": 0.0,
    "train.steps": 30300,
    "train.precision": "auto",
    "train.compile": "auto",
    "train.log_every": 50,
    "train.eval_every": 1000,
    "train.checkpoint_every": 1000,
    "train.keep_checkpoints": 2,
    "cluster.zero_stage": 0,
    "cluster.sync_batchnorm": None,
    "cluster.timeout": 600.0,
    "tracking.enabled": True,
    "tracking.uri": None,
    "tracking.experiment": "greyreid",
    "tracking.parent": None,
    "tracking.pictures": False,
}

MIGRATIONS = (
    Migration("0.1.0", added=_INITIAL_SETTINGS),
    Migration("0.2.0", added={"batch.shrink": False, "model.trust_code": False}),
    Migration(
        "0.3.0",
        added={
            "data.early_size": None,
            "data.early_share": 0.75,
            "batch.across_cameras": False,
            "augment.jitter": 0.0,
            "model.class_token": False,
            "model.drop_path": 0.0,
            "model.shared_backbone": False,
            "model.head": "joint",
            "optimizer.norm_lr": None,
            "optimizer.layer_decay": 1.0,
            "optimizer.freeze": 0.0,
            "optimizer.decay_norms": True,
        },
    ),
)


def list_migrations() -> list[Migration]:
    """Return the migrations of the shared settings, then each method's, oldest first."""
    migrations = list(MIGRATIONS)
    for method_migrations in collect_declarations("MIGRATIONS"):
        migrations += method_migrations
    return migrations


def get_pinned_values() -> Settings:
    """Return the pinned value of every built-in setting."""
    return {key: value for entry in list_migrations() for key, value in entry.added.items()}


def find_default_change(key: str) -> str | None:
    """Return the latest release that changed the default of `key`, or None."""
    releases = [entry.release for entry in list_migrations() if key in entry.changed_defaults]
    return releases[-1] if releases else None


def migrate_record_settings(
    stored_settings: Settings, config_class: type[Config] | None = None
) -> Settings:
    """Upgrade and validate the settings in a `run.json`. A custom method is never imported.

    Args:
        stored_settings: The record's settings, from any release.
        config_class: The method's settings class, if the caller has it. Without it, a custom
            method keeps every stored key, since it may extend a built-in method's sections.

    Returns:
        The settings with pinned values for missing keys, and without other methods' keys.

    Raises:
        UserError: A built-in setting has an invalid value.
    """
    method = str(stored_settings.get("method"))
    builtin_class = get_builtin_config_class(method)
    settings = _add_pinned_values(stored_settings, config_class or builtin_class)

    # 0.1.0 accepted a URI with a token, and an empty experiment name.
    if isinstance(settings.get("tracking.uri"), str):
        settings["tracking.uri"] = strip_secrets(settings["tracking.uri"])
    if settings.get("tracking.experiment") == "":
        settings["tracking.experiment"] = _INITIAL_SETTINGS["tracking.experiment"]

    if config_class or method in get_builtin_methods():
        settings = {
            key: value
            for key, value in settings.items()
            if not is_unused(key, method, config_class or builtin_class)
        }
    builtin_keys = get_defaults(builtin_class)
    typed_settings = {k: v for k, v in settings.items() if is_within(k, builtin_keys)}
    return merge_settings(settings, validate_settings(builtin_class, typed_settings).to_flat_dict())


def migrate_recipe(recipe: Settings, method: str, config_class: type[Config]) -> Settings:
    """Upgrade a recipe file's settings if greyreid wrote them; return any other recipe unchanged.

    A resolved recipe is recognised by its contents, so a copy is too: it sets every shared setting
    of 0.1.0 that the method reads. Any other recipe takes the current defaults.

    Args:
        recipe: The settings of a file that has no `base`.
        method: The method to train, after overrides.
        config_class: That method's settings class.
    """
    required_keys = (key for key in _INITIAL_SETTINGS if not is_within(key, config_class.unused))
    if not all(_is_set(key, recipe) for key in required_keys):
        return recipe
    # Under another method, that method's sections are new to the recipe and take their defaults.
    settings = _add_pinned_values(
        recipe, config_class if recipe.get("method") == method else Config
    )
    # 0.1.0 wrote every method's sections. An edited value stays, to be reported as unused.
    pinned_values = get_pinned_values()
    return {
        key: value
        for key, value in settings.items()
        if not (
            key in pinned_values
            and value == pinned_values[key]
            and is_unused(key, method, config_class)
        )
    }


def migrate_spec(stored_spec: dict[str, Any], spec_class: type[Section]) -> dict[str, Any]:
    """Return a model's `stored_spec` with pinned values for its missing `spec_class` fields."""
    pinned_values = get_pinned_values()
    keys = {name: f"{spec_class.migration_section}.{name}" for name in spec_class.model_fields}
    pinned_spec = {name: pinned_values[key] for name, key in keys.items() if key in pinned_values}
    return pinned_spec | stored_spec


def _add_pinned_values(settings: Settings, config_class: type[Config]) -> Settings:
    valid_keys = get_defaults(config_class)
    return settings | {
        key: value
        for key, value in get_pinned_values().items()
        if key in valid_keys and not _is_set(key, settings)
    }


def _is_set(key: str, settings: Settings) -> bool:
    """Return whether `settings` has `key`, a parent of it, or a child as in `loss.margin.grey`."""
    return (
        key in settings
        or is_within(key, settings)
        or any(other_key.startswith(f"{key}.") for other_key in settings)
    )
