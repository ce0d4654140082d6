"""Parses identities and cameras from file names in the style of the public benchmarks."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from greyreid.core.data.table import JUNK, ImageTable

# 0001_c1s1_000151_01.jpg, or MSMT17's 0001_000_01_0303morning_0015_0.jpg. The limit of 7 digits
# keeps a date or a timestamp from being parsed as an identity.
_NAME = re.compile(r"(-1|\d{1,7})_(?:c(\d{1,9})|\d{3}_(\d\d)_\d{4}[a-z]+_)", re.I | re.ASCII)
_SAMPLE_SIZE = 100  # names that are tested before all are parsed


def parse_file_name(path: str) -> tuple[str, str]:
    """Return the identity and the camera in the base name of `path`, or two empty strings."""
    match = _NAME.match(path, path.rfind("/") + 1)
    return _normalize_numbers(match[1], match[2] or match[3]) if match else ("", "")


def parse_file_names(paths: Sequence[str]) -> ImageTable | None:
    """Return a table of `paths` with their labels, or None unless most names contain labels."""
    sample = paths[:: max(1, len(paths) // _SAMPLE_SIZE)]
    if 2 * sum(bool(parse_file_name(path)[0]) for path in sample) <= len(sample):
        return None
    identities, cameras = zip(*map(parse_file_name, paths), strict=True)
    return ImageTable.from_columns(paths, identities=identities, cameras=cameras)


def is_one_to_one(first: Iterable[str], second: Iterable[str]) -> bool:
    """Return whether the rows with a value in both columns exist and define a bijection."""
    pairs = {pair for pair in zip(first, second, strict=True) if all(pair)}
    return len(pairs) == len(dict(pairs)) == len({value for _, value in pairs}) > 0


@cache
def _normalize_numbers(identity: str, camera: str) -> tuple[str, str]:
    return JUNK if identity == JUNK else f"{int(identity):04}", str(int(camera))
