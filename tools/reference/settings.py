"""settings.md, from the pydantic settings of the built-in methods."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from greyreid.core.config.registry import get_builtin_methods
from greyreid.core.config.schema import Location, Section
from tools.reference.markdown import (
    GLOSSARY_NOTE,
    escape_text,
    format_link,
    format_table,
    get_summary,
)

_INTRODUCTION = """\
A recipe is a YAML file of these settings. `key=value` on the command line overrides one,
with the value in YAML, as in `data.size=[256,128]`.
The defaults below apply where a recipe sets nothing,
and `greyreid recipes NAME` prints a recipe's own values."""
_TOP_LEVEL = "Top level"
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    NoneType: "`null`",
    Any: "any value",
}
_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_MAX_SHOWN_BOUND = 2**53  # A larger bound only guards against integer overflow.


@dataclass
class _Setting:
    field_info: FieldInfo
    defaults_by_method: dict[str, Any] = field(default_factory=dict)


@dataclass
class _SettingGroup:
    docstring: str | None = None
    settings_by_key: dict[str, _Setting] = field(default_factory=dict)


def render_settings() -> Iterator[str]:
    """Yield the page's blocks."""
    classes_by_method = {name: entry.config_class for name, entry in get_builtin_methods().items()}
    groups = {_TOP_LEVEL: _SettingGroup()}
    # A method with fewer base classes comes first, so shared settings precede a method's own.
    method_names = sorted(classes_by_method, key=lambda n: (len(classes_by_method[n].__mro__), n))
    for method_name in method_names:
        _collect_settings(classes_by_method[method_name](), "", method_name, groups)

    yield "# Settings"
    yield f"{_INTRODUCTION}\n{GLOSSARY_NOTE}"
    yield "Sections: " + ", ".join(map(format_link, groups)) + "."
    yield "## Methods"
    yield "`method` selects the training method, and with it the settings that exist."
    shared_sections = classes_by_method[method_names[0]].model_fields
    yield format_table(
        ["Method", "Description", "Its own section", "Settings that it does not use"],
        (
            [
                f"`{name}`",
                get_summary(classes_by_method[name].__doc__),
                ", ".join(
                    format_link(section)
                    for section in classes_by_method[name].model_fields
                    if section not in shared_sections
                ),
                _format_names(classes_by_method[name].unused),
            ]
            for name in method_names
        ),
    )
    for heading, group in groups.items():
        yield f"## {heading}"
        yield get_summary(group.docstring)
        yield _format_group(group)


def format_type(annotation: Any, metadata: Sequence[Any] = ()) -> str:
    """Return `annotation` in words, with the constraints in pydantic's `metadata`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        constraints = list(metadata)
        for item in arguments[1:]:
            constraints += item.metadata if isinstance(item, FieldInfo) else [item]
        return format_type(arguments[0], constraints)
    if origin in (Union, UnionType):
        return " or ".join(
            format_type(argument, () if argument is NoneType else metadata)
            for argument in arguments
        )
    if origin is Literal:
        return " or ".join(f"`{argument}`" for argument in arguments)
    if origin is dict:
        return f"mapping of names to ({format_type(arguments[1])})"
    if origin is tuple and arguments[-1] is not Ellipsis:
        assert all(argument == arguments[0] for argument in arguments), annotation
        return f"list of {len(arguments)} × ({format_type(arguments[0])})"
    if origin in (tuple, list):
        max_length = _get_constraint(metadata, "max_length")
        count = f"up to {max_length} × " if max_length else ""
        return f"list of {count}({format_type(arguments[0])})"
    if get_args(Location)[1] in metadata:
        return "path"
    bounds = [
        f"{symbol} {bound:g}"
        for name, symbol in _BOUND_SYMBOLS.items()
        if (bound := _get_constraint(metadata, name)) is not None and bound < _MAX_SHOWN_BOUND
    ]
    return f"{_TYPE_NAMES[annotation]} {', '.join(bounds)}".strip()


def _collect_settings(
    section: Section, path: str, method_name: str, groups: dict[str, _SettingGroup]
) -> None:
    """Add the settings of `section` (at the dotted key `path`) and its subsections to `groups`."""
    group = groups.setdefault(path or _TOP_LEVEL, _SettingGroup(type(section).__doc__))
    for name, field_info in type(section).model_fields.items():
        key, value = f"{path}.{name}".lstrip("."), getattr(section, name)
        if isinstance(value, Section):
            _collect_settings(value, key, method_name, groups)
        else:
            setting = group.settings_by_key.setdefault(key, _Setting(field_info))
            setting.defaults_by_method[method_name] = value


def _format_group(group: _SettingGroup) -> str:
    settings = group.settings_by_key
    method_count = max(len(setting.defaults_by_method) for setting in settings.values())
    rows = []
    for key, setting in settings.items():
        field_info = setting.field_info
        description = escape_text(field_info.description or "")
        if len(setting.defaults_by_method) < method_count:
            description += f" Only for {_format_names(list(setting.defaults_by_method))}."
        type_name = format_type(field_info.annotation, field_info.metadata)
        rows.append([f"`{key}`", type_name, _format_defaults(setting), description])
    return format_table(["Key", "Type", "Default", "Description"], rows)


def _format_defaults(setting: _Setting) -> str:
    (_, default), *other_defaults = setting.defaults_by_method.items()
    texts = [_format_value(default)]
    for method_name, value in other_defaults:
        if value != default:
            texts.append(f"{_format_value(value)} for `{method_name}`")
    return "; ".join(texts)


def _format_value(value: Any) -> str:
    return "`" + json.dumps(value, separators=(",", ":")).replace('""', "''").replace('"', "") + "`"


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _get_constraint(metadata: Sequence[Any], name: str) -> Any:
    return next((getattr(item, name) for item in metadata if hasattr(item, name)), None)
