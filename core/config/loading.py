"""Build a `Config` from a recipe and `key=value` overrides, and write one as YAML."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from greyreid.core.config.flat_settings import (
    Settings,
    is_default,
    is_unused,
    merge_settings,
    nest_settings,
    validate_settings,
)
from greyreid.core.config.migrations import migrate_recipe
from greyreid.core.config.model_config import StoredConfig
from greyreid.core.config.registry import find_config_class, get_builtin_networks
from greyreid.core.config.schema import (
    MAX_DEPTH,
    MODEL_PLACEHOLDER,
    Architecture,
    Config,
    flatten_settings,
)
from greyreid.core.config.yaml_files import dump_yaml, parse_yaml, read_yaml
from greyreid.core.runtime.errors import UserError, escape_control_characters
from greyreid.core.runtime.files import StrPath

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"

Overrides = Mapping[str, Any] | Iterable[str]

_ARCHITECTURE_KEYS = ("data.size", *(f"model.{name}" for name in Architecture.model_fields))


def list_yaml_files(directory: Path) -> dict[str, Path]:
    """Return the YAML files in `directory` by stem, in natural order: `table-4`, `table-10`."""
    paths = {path.stem: path for path in directory.glob("*.yaml")}
    names = sorted(paths, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(4), name))
    return {name: paths[name] for name in names}


def find_yaml_file(name: StrPath, builtin_directory: Path, base_directory: Path = Path()) -> Path:
    """Resolve `name` as a YAML file's stem in `builtin_directory`, or else as a path.

    A relative path is resolved against `base_directory`.
    """
    builtin_files = list_yaml_files(builtin_directory)
    path = builtin_files.get(str(name), base_directory / name)
    if not os.path.isfile(path):
        raise UserError(f"{str(name)!r} is neither a file nor one of: {', '.join(builtin_files)}")
    return path


def load_recipe(
    recipe: StrPath | Config, overrides: Overrides = (), resumed_settings: Settings | None = None
) -> Config:
    """Resolve a recipe and its overrides to validated settings.

    Args:
        recipe: A built-in recipe's name, the path of a YAML file, or a `Config`.
        overrides: `key=value` strings, or a mapping with dotted keys.
        resumed_settings: The stored settings of the run to resume. They supply the architecture
            if the model at `model.init` no longer exists.

    Returns:
        An instance of the method's `Config` subclass.

    Raises:
        UserError: A setting is unknown, invalid, or changed but unused by the method.
    """
    if not isinstance(overrides, Mapping):
        overrides = parse_overrides(overrides)
    if isinstance(recipe, Config):
        explicit_settings = merge_settings(recipe.to_flat_dict(), flatten_settings(overrides))
    else:
        explicit_settings = _merge_layers([*_read_layers(recipe), flatten_settings(overrides)])

    settings, init_path = explicit_settings, explicit_settings.get("model.init")
    has_init = init_path and isinstance(init_path, str | Path) and init_path != MODEL_PLACEHOLDER
    if has_init and "model.backbone" not in settings:
        settings = _read_architecture(str(init_path), resumed_settings) | settings

    method = str(settings.get("method", Config().method))
    config_class = find_config_class(method)
    used_settings = {}
    for key, value in settings.items():
        if not is_unused(key, method, config_class):
            used_settings[key] = value
        elif key in explicit_settings and not is_default(key, value):
            raise UserError(f"method={method} does not use {key}; remove that setting")
    return validate_settings(config_class, used_settings)


def parse_overrides(overrides: Iterable[str]) -> Settings:
    """Parse the `key=value` strings in `overrides`."""
    settings = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"expected key=value, such as train.steps=100, not {override!r}")
        settings[key] = parse_yaml(text, key) if _is_yaml_value(key, text) else text
    return settings


def format_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Return `settings` as printable, single-line strings that `parse_overrides` reads back."""
    return [f"{key}={format_value(key, value)}" for key, value in settings.items()]


def format_value(key: str, value: Any) -> str:
    """Return `value` as it is written after `key=` on the command line."""
    if (
        isinstance(value, str)
        and not _is_yaml_value(key, value)
        and escape_control_characters(value) == value
    ):
        return value
    return json.dumps(value)


def format_recipe(config: Config) -> str:
    """Return `config` as a recipe that lists every setting which its method reads."""
    omitted_keys: list[str] = []
    if config.model.init == MODEL_PLACEHOLDER:  # `model.init` will supply these
        omitted_keys += _ARCHITECTURE_KEYS
        if config.method == Config().method:
            omitted_keys.append("method")
    settings = {
        key: value
        for key, value in config.to_flat_dict().items()
        if key not in omitted_keys and not is_unused(key, config.method, type(config))
    }
    return dump_yaml(nest_settings(settings))


def _is_yaml_value(key: str, text: str) -> bool:
    """Return whether to parse `text` as YAML: a list, map, quoted string, boolean or null.

    Other text is left for its setting's type to convert, which preserves an experiment named `007`
    or a path that contains `#`. Options have no type, so they are always YAML.
    """
    is_constant = text.lower() in ("true", "false", "null")
    return is_constant or text.startswith(("[", "{", '"')) or key.startswith("options.")


def _read_layers(
    recipe: StrPath, base_directory: Path = Path(), child_paths: tuple[Path, ...] = ()
) -> list[Settings]:
    """Return the settings of each file in `recipe`'s chain of `base` files, root first."""
    path = find_yaml_file(recipe, RECIPE_DIRECTORY, base_directory)
    if path.resolve() in child_paths:
        raise UserError(f"{path} inherits from itself through `base`; remove the cycle")
    if len(child_paths) == MAX_DEPTH:
        raise UserError(f"{path} is more than {MAX_DEPTH} `base` files deep, which is the limit")
    contents = read_yaml(path)
    base_layers = []
    if "base" in contents:
        base_name = str(contents.pop("base") or "")
        base_layers = _read_layers(base_name, path.parent, (*child_paths, path.resolve()))
    return [*base_layers, flatten_settings(contents)]


def _merge_layers(layers: list[Settings]) -> Settings:
    """Merge `layers` in order, after migrating the first if it is a resolved recipe."""
    root_layer, *other_layers = layers
    if "method" in root_layer:
        method = str(next(layer["method"] for layer in reversed(layers) if "method" in layer))
        root_layer = migrate_recipe(root_layer, method, find_config_class(method))
    return reduce(merge_settings, [root_layer, *other_layers], {})


def _read_architecture(model_path: str, resumed_settings: Settings | None) -> Settings:
    """Return the settings that rebuild the model at `model_path`, for a recipe with no backbone."""
    directory, networks = os.path.expanduser(model_path), get_builtin_networks()
    if resumed_settings and not os.path.exists(directory):
        finetuning_keys = {key for entry in networks.values() for key in entry.finetuning or ()}
        keys = (*finetuning_keys, *_ARCHITECTURE_KEYS)
        return {key: resumed_settings[key] for key in keys if key in resumed_settings}
    stored = StoredConfig.from_directory(directory)
    finetuning = networks[stored.network].finetuning if stored.network in networks else {}
    if finetuning is None:
        return {}
    spec = stored.parse_spec(Architecture).model_dump(mode="json")
    return flatten_settings({"model": spec, "data": {"size": stored.size}}) | dict(finetuning)
