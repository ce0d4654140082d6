"""Detect `options.*` settings that a custom method never reads, such as misspelt ones."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

_MAX_CALL_DEPTH = 4


class TrackedOptions(dict[str, Any]):
    """A dict that records which keys are read. Iterating over it reads all of them."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(
            {k: TrackedOptions(v) if isinstance(v, dict) else v for k, v in options.items()}
        )
        self.requested_keys: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.requested_keys.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.requested_keys.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self.requested_keys.update(self.keys())
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        self.requested_keys.add(key)
        return super().setdefault(key, default)

    def items(self) -> Any:
        self.requested_keys.update(self.keys())
        return super().items()

    def values(self) -> Any:
        self.requested_keys.update(self.keys())
        return super().values()

    def list_unread_keys(self, prefix: str = "options") -> dict[str, list[str]]:
        """Map each unread dotted key to the keys that were requested in its section."""
        unread_keys = {}
        for key, value in super().items():
            if key not in self.requested_keys:
                unread_keys[f"{prefix}.{key}"] = [f"{prefix}.{k}" for k in self.requested_keys]
            elif isinstance(value, TrackedOptions) and value.requested_keys:
                # With no recorded read, the section was passed on as a unit, e.g. to pydantic.
                unread_keys |= value.list_unread_keys(f"{prefix}.{key}")
        return unread_keys


def find_string_literals(values: Iterable[object], depth: int = _MAX_CALL_DEPTH) -> Iterator[str]:
    """Yield the string literals of the classes and functions in `values`, and of their callees.

    `depth` limits the recursion. Library code reads no option, and is skipped.
    """
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | list | frozenset | set | dict) and depth:
            yield from find_string_literals(value, depth - 1)
        elif isinstance(value, property | staticmethod | classmethod):
            function = value.fget if isinstance(value, property) else value.__func__
            yield from find_string_literals([function], depth)
        elif isinstance(value, type) and depth:
            for base in filter(_is_user_code, value.__mro__):
                yield from find_string_literals(vars(base).values(), depth - 1)
        elif isinstance(value, FunctionType) and _is_user_code(value) and depth:
            function = inspect.unwrap(value)
            for code in _walk_code(function.__code__):
                yield from find_string_literals(code.co_consts, depth)
                yield from find_string_literals(
                    map(function.__globals__.get, code.co_names), depth - 1
                )


def _is_user_code(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] not in ("greyreid", "torch", "pydantic")


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
