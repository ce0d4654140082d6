"""Package versions, for run records, `greyreid doctor` and the benchmarks."""

import platform
from collections.abc import Iterable
from contextlib import suppress


def get_installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Return the versions of Python and of each installed one of `packages`, by name."""
    from importlib import metadata  # slow to import

    versions = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
