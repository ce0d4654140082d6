"""Resolve methods and networks: built-in ones by short name, others as `package.module:Class`.

Built-in ones are plug-ins, so that this package depends on none of them. Each declares its
`METHODS`, `NETWORKS` and `MIGRATIONS` in `core/*/*/settings.py`, which must not import torch.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from greyreid.core.config.schema import Config
from greyreid.core.runtime.errors import UserError


@dataclass(frozen=True)
class MethodEntry:
    """A built-in method: its class as `package.module:Class`, and its settings class."""

    class_path: str
    config_class: type[Config]


@dataclass(frozen=True)
class NetworkEntry:
    """A built-in network.

    Attributes:
        class_path: Its class, as `package.module:Class`.
        finetuning: The overrides with which `finetune` trains it, or None if it cannot.
    """

    class_path: str
    finetuning: Mapping[str, Any] | None


def get_builtin_methods() -> dict[str, MethodEntry]:
    """Return the built-in methods by the name that the `method` setting takes."""
    return _merge_declarations("METHODS")


def get_builtin_networks() -> dict[str, NetworkEntry]:
    """Return the built-in networks by the name that a model's `config.json` stores."""
    return _merge_declarations("NETWORKS")


def find_method(name: str) -> Any:
    """Import and return the `Method` subclass that `name` refers to."""
    method_class = _import_object(name, get_builtin_methods())
    # `Method` depends on this package, so it is recognised by its `settings` class.
    config_class = getattr(method_class, "settings", None)
    if not (isinstance(method_class, type) and _is_subclass(config_class, Config)):
        raise UserError(f"method={name} must name a subclass of `Method`")
    return method_class


def find_config_class(method: str) -> type[Config]:
    """Return the settings class of `method`. This imports a custom method's module."""
    entry = get_builtin_methods().get(method)
    return entry.config_class if entry else find_method(method).settings


def get_builtin_config_class(method: str) -> type[Config]:
    """Return the settings class of a built-in `method`, or `Config`. No user code is imported."""
    entry = get_builtin_methods().get(method)
    return entry.config_class if entry else Config


def find_class(
    name: str, builtin_entries: Mapping[str, MethodEntry | NetworkEntry], base_class: type
) -> Any:
    """Import and return a subclass of `base_class`.

    `name` is a key of `builtin_entries`, or `package.module:Class`.
    """
    target = _import_object(name, builtin_entries)
    if not _is_subclass(target, base_class):
        raise UserError(
            f"{name} must name a subclass of {base_class.__module__}.{base_class.__name__}"
        )
    return target


def get_network_name(network_class: type) -> str:
    """Return the name under which a `network_class` is stored: its short name, if it has one."""
    class_path = f"{network_class.__module__}:{network_class.__qualname__}"
    short_names = (name for name, e in get_builtin_networks().items() if e.class_path == class_path)
    return next(short_names, class_path)


@cache
def collect_declarations(variable_name: str) -> list[Any]:
    """Return the value of `variable_name` in each plug-in's `settings.py` that defines it."""
    paths = sorted(Path(__file__).parent.parent.glob("*/*/settings.py"))
    modules = [
        import_module(f"..{path.parts[-3]}.{path.parts[-2]}.settings", __package__)
        for path in paths
    ]
    return [getattr(module, variable_name) for module in modules if hasattr(module, variable_name)]


@cache
def _merge_declarations(variable_name: str) -> dict[str, Any]:
    tables = collect_declarations(variable_name)
    return {name: entry for table in tables for name, entry in table.items()}


def _is_subclass(value: object, base_class: type) -> bool:
    return isinstance(value, type) and issubclass(value, base_class)


def _import_object(name: str, builtin_entries: Mapping[str, MethodEntry | NetworkEntry]) -> Any:
    """Return the object that `name` refers to, or None if its module has no such attribute."""
    if name in builtin_entries:
        return resolve_name(builtin_entries[name].class_path)
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise UserError(
            f"{name!r} is not one of {', '.join(builtin_entries)}, or a package.module:Class"
        )
    module_name, qualified_name = name.split(":")
    try:
        target: Any = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its imports failed
        raise UserError(f"cannot import {name} ({error}); install its package") from None
    for attribute in qualified_name.split("."):
        target = getattr(target, attribute, None)
    return target
