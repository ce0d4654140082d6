"""Merge and validate settings in their flat form: a dict with dotted keys."""

import difflib
import re
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from greyreid.core.config.registry import get_builtin_methods
from greyreid.core.config.schema import MAX_DEPTH, Config, flatten_settings, is_within
from greyreid.core.runtime.errors import UserError, join_lines

Settings = dict[str, Any]  # by dotted key, such as `optimizer.lr`

_MAX_REPORTED_ERRORS = 20


def merge_settings(settings: Settings, overrides: Settings) -> Settings:
    """Return `settings` with `overrides` applied.

    An override replaces its key, all keys nested under it, and a scalar at a parent key.
    """
    if _has_branch_margins(overrides) and not _has_branch_margins(settings):
        # Overriding one branch's margin leaves the other branches at the scalar margin.
        scalar_margin = (settings | overrides).get("loss.margin", Config().loss.margin)
        overrides = {"loss.margin.default": scalar_margin} | overrides
    parent_keys = {parent for key in overrides for parent in _list_parent_keys(key)}
    retained = {
        key: value
        for key, value in settings.items()
        if not any(parent in overrides for parent in _list_parent_keys(key))
    }
    return {key: value for key, value in (retained | overrides).items() if key not in parent_keys}


def nest_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` as nested dicts, with each `Path` converted to a string."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = str(value) if isinstance(value, Path) else value
    return tree


def validate_settings(config_class: type[Config], settings: Settings) -> Config:
    """Build a `config_class` from `settings`, or raise a `UserError` naming each invalid key."""
    try:
        return config_class.model_validate(nest_settings(settings))
    except ValidationError as error:
        # A union type reports one error per alternative; keep the first for each setting.
        errors = error.errors()[:_MAX_REPORTED_ERRORS]
        first_errors = {details["loc"][:2]: details for details in reversed(errors)}
        raise UserError(
            join_lines(_format_error(e, config_class) for e in reversed(first_errors.values()))
        ) from None


@cache
def get_defaults(config_class: type[Config]) -> Settings:
    """Return the default of every setting of `config_class`. The result is cached: do not edit."""
    return config_class.model_construct().to_flat_dict()


def is_unused(key: str, method: str, config_class: type[Config]) -> bool:
    """Return whether `key` is a built-in setting that `method`, with `config_class`, ignores."""
    if method in get_builtin_methods() and is_within(key, ("options", *config_class.unused)):
        return True
    return key not in get_defaults(config_class) and _find_declaring_class(key) is not None


def is_default(key: str, value: Any) -> bool:
    """Return whether `value`, once validated, is the default of the built-in setting `key`."""
    config_class = _find_declaring_class(key)
    if config_class is None:
        return False
    validated_value = validate_settings(config_class, {key: value}).to_flat_dict().get(key)
    return validated_value == get_defaults(config_class)[key]


def _find_declaring_class(key: str) -> type[Config] | None:
    config_classes = (entry.config_class for entry in get_builtin_methods().values())
    return next((cls for cls in config_classes if key in get_defaults(cls)), None)


def _has_branch_margins(settings: Settings) -> bool:
    return any(key.startswith("loss.margin.") for key in settings)


def _list_parent_keys(key: str) -> list[str]:
    """Return `["a", "a.b"]` for `a.b.c`."""
    if key.count(".") >= MAX_DEPTH:
        raise UserError(f"{key[:80]} nests more than {MAX_DEPTH} levels, which is the limit")
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]


def _format_error(details: Any, config_class: type[Config]) -> str:
    """Format one entry of `ValidationError.errors()`."""
    key = ".".join(map(str, details["loc"][:2]))
    if details["type"] == "extra_forbidden":
        if isinstance(details["input"], dict):
            key = next(iter(flatten_settings(details["input"], f"{key}.")), key)
        valid_keys = list(get_defaults(config_class))
        same_name_keys = [k for k in valid_keys if k.split(".")[-1] == key.split(".")[-1]]
        closest = difflib.get_close_matches(key[:80], same_name_keys or valid_keys, n=1, cutoff=0)
        return f"unknown setting {key}; did you mean {closest[0]}?"
    if details["type"] == "value_error":
        return ": ".join(filter(None, [key, str(details["ctx"]["error"])]))
    if details["type"] == "missing" or key.startswith("tracking"):  # a URI may contain a password
        return f"{key}: {details['msg']}"
    return f"{key}: {details['msg']}, not {details['input']!r:.80}"
