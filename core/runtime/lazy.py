"""Lazy package exports, so that a command imports torch only if it needs it."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any


def make_lazy_exports(package: str, **locations: str) -> tuple[list[str], Callable[[str], Any]]:
    """Return `__all__` and `__getattr__` for `package`.

    Each of `locations` maps an exported name to `module:attribute` or `module`, relative to
    `package`.
    """

    def resolve_export(name: str) -> Any:
        if name not in locations:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, _, attribute = locations[name].partition(":")
        return resolve_name(f"{package}.{module}:{attribute}")

    return list(locations), resolve_export
