"""The source of each row: the table, directory or image that `embed` read its labels from.

Trackers and clustering tools restart their numbers in every run, so a number identifies a track or
an identity only within one source. A source is named `PATH#DIGEST`, since a pipeline may write
unrelated tables to one path. Rows of format 1 have no source, or `GALLERY#` once they are joined
into another gallery; their directories and times stand in for it. Rows that are added through
`Gallery` have the source `NAME#memory`.
"""

import os
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.unfinished import Markers
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, hash_values

_DIGEST_LENGTH = 8


@dataclass(frozen=True)
class Source:
    """The input of one `embed` command."""

    path: str  # with symbolic links resolved
    labels: ImageTable
    stat_signatures: dict[str, str] = field(default_factory=dict)  # by path
    # Set only for a gallery, whose rows and markers are copied:
    row_names: np.ndarray | None = None
    unfinished_sources: Markers = ()

    def get_row_names(self, stored: GalleryRows) -> np.ndarray:
        """Return the source name of each row, given the related rows `stored` in the gallery."""
        if self.row_names is not None:
            return np.where(self.row_names == "", f"{self.path}#", self.row_names)
        return np.full(len(self.labels), self._get_name(stored), object)

    def _get_name(self, stored: GalleryRows) -> str:
        """Return the source's name. One with no identities keeps its name while it grows.

        With identities, any change may have renumbered them, and so gives a new name.
        """
        contents = get_byte_digests(self.labels.digests).tolist()
        if not any(self.labels.identities):
            content_set, previous = set(contents), stored[match_source(stored.sources, self.path)]
            previous_contents = get_byte_digests(previous.labels.digests)
            for name, digest in zip(previous.sources, previous_contents, strict=True):
                if digest in content_set:
                    return name
        digest = hash_values([contents, self.labels.identities.tolist()])
        return f"{self.path}#{digest[:_DIGEST_LENGTH]}"


def make_memory_source_name(source: str) -> str:
    """Return the source name of the rows that a caller adds under the name `source`."""
    if not isinstance(source, str) or not source:
        raise UserError(f"source={source!r} is not a non-empty string")
    return f"{source}#memory"


def get_source_path(name: str) -> str:
    """Return the path in the source name `name`."""
    return name.rpartition("#")[0]


def is_recorded(name: str) -> bool:
    """Return whether the source name `name` identifies a single input."""
    return name != "" and not name.endswith("#")


def match_source(names: np.ndarray, source: StrPath) -> np.ndarray:
    """Return a mask of the `names` that equal `source`, which is a source name or its path."""
    # The name of a source in memory is not a path, so it is also compared unresolved.
    spellings = {os.path.realpath(source), os.fspath(source)}
    matches = {name for name in set(names) if spellings & {name, get_source_path(name)}}
    return np.fromiter(map(matches.__contains__, names), bool, len(names))


def match_directory(paths: np.ndarray, directory: StrPath) -> np.ndarray:
    """Return a mask of the `paths` at any depth in `directory`, with symbolic links resolved."""
    prefix = os.path.join(os.path.realpath(directory), "")

    @cache
    def is_inside(parent: str) -> bool:
        return os.path.join(os.path.realpath(parent), "").startswith(prefix)

    return np.array([path != "" and is_inside(os.path.dirname(path)) for path in paths], bool)


def get_root_directories(labels: ImageTable) -> np.ndarray:
    """Return each image's directory without the trailing levels that are named after its labels.

    The root directory of `monday/cam1/7/0.jpg` is `monday`.
    """

    @cache
    def get_root(directory: str, *names: str) -> str:
        suffixes = tuple(level for name in names for level in name.split("/") if level)
        parent, level = os.path.split(directory)
        while level in suffixes or (level.endswith(suffixes) and not level[:1].isdigit()):
            directory = parent
            parent, level = os.path.split(directory)
        return directory

    directories = map(os.path.dirname, labels.paths)
    roots = map(get_root, directories, labels.identities, labels.cameras, labels.tracks)
    return np.array(list(roots), object)
