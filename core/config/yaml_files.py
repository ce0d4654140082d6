"""Read and write a strict subset of YAML: decimal numbers, unique keys and bounded size."""

import re
from pathlib import Path
from typing import Any

import yaml

from greyreid.core.config.schema import MAX_DEPTH
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import read_bytes

MAX_BYTES = 2**18
# These two limits apply after aliases are expanded.
MAX_VALUES = 100_000
MAX_CHARACTERS = 2**20

_TAG_PREFIX = "tag:yaml.org,2002:"
# YAML 1.1 reads 010 as 8, 1:30 as 90 and 1e-3 as a string. Here only plain decimals are
# numbers; other scalars stay strings, for their setting's type to convert.
_NUMBER_PATTERNS = {
    "int": r"[-+]?(0|[1-9](_?[0-9]){0,19})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}


class _Loader(yaml.SafeLoader):
    """Rejects tags, duplicate keys, and documents that exceed the limits."""

    yaml_implicit_resolvers = {
        prefix: [rule for rule in rules if rule[0].endswith((":bool", ":null", ":merge"))]
        for prefix, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int, int]] = {}  # depth, values, characters

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if getattr(event, "tag", None) not in (None, f"{_TAG_PREFIX}str"):
            raise _make_error(f"the tag {event.tag} is not supported", event)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _make_error(f"it nests more than {MAX_DEPTH} levels, which is the limit", event)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._sizes[node] = self._measure_node(node)
        elif node not in self._sizes:
            raise _make_error("an alias refers to itself", event)
        return node

    def _measure_node(self, node: yaml.Node) -> tuple[int, int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1, 1, len(node.value)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            children = [child for pair in node.value for child in pair]
        depths, values, characters = zip((0, 1, 0), *map(self._sizes.get, children), strict=True)
        node_size = 1 + max(depths), sum(values), sum(characters)
        limits = {"levels": MAX_DEPTH, "values": MAX_VALUES, "characters": MAX_CHARACTERS}
        for count, (unit, limit) in zip(node_size, limits.items(), strict=True):
            if count > limit:
                raise _make_error(f"it expands to more than {limit:,} {unit}, the limit", node)
        return node_size


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and quotes any string that `_Loader` would read as a number."""

    def represent_list(self, data: Any) -> Any:
        return self.represent_sequence(f"{_TAG_PREFIX}seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)
for _type_name, _pattern in _NUMBER_PATTERNS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(
            _TAG_PREFIX + _type_name, re.compile(_pattern + "$"), list("-+.0123456789")
        )


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the non-empty mapping in the file at `path`, or raise `UserError`."""
    contents = parse_yaml(read_bytes(path, MAX_BYTES), str(path))
    if not contents:
        raise UserError(f"{path} is empty; it must contain `key: value` lines")
    if not isinstance(contents, dict):
        raise UserError(f"{path} must contain `key: value` lines")
    return contents


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse `text`. `source` is the file or the setting that a `UserError` names."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        position = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
    except yaml.reader.ReaderError as error:
        position, cause = "", f"{error.reason} at byte {error.position}; save it as UTF-8 text"
    except (ValueError, OverflowError) as error:  # an escape outside the Unicode range
        position, cause = "", str(error)
    raise UserError(f"{source}{position} is not valid YAML: {cause}")


def dump_yaml(tree: dict[str, Any]) -> str:
    """Return `tree` as YAML, with its keys in insertion order."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False)


def _check_keys(node: yaml.MappingNode) -> None:
    """Reject duplicate and non-scalar keys, and tag every key as a string."""
    seen_keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _make_error("a key must be a scalar", key)
        if key.value in seen_keys:
            raise _make_error(f"{key.value} is given twice; merge the two entries", key)
        seen_keys.add(key.value)
        if key.tag != f"{_TAG_PREFIX}merge":
            key.tag = f"{_TAG_PREFIX}str"


def _make_error(problem: str, node_or_event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node_or_event.start_mark)
