"""Selects the rows that meet the conditions of `gallery remove`."""

from dataclasses import dataclass

import numpy as np

from greyreid.core.data.readers import get_spelling_key
from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.table import JUNK
from greyreid.core.gallery.filters import Time, get_time_range, warn_of_untimed
from greyreid.core.gallery.lookup import filter_slots, find_slots, find_slots_outside, list_labels
from greyreid.core.gallery.missing import find_missing_slots, require_mounted
from greyreid.core.gallery.rows import LABEL_COLUMNS, GalleryRows
from greyreid.core.gallery.sources import match_directory, match_source
from greyreid.core.gallery.store import Store
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath


@dataclass(frozen=True)
class RemovalConditions:
    """What to remove. Each field is the option of `gallery remove` with the same name."""

    identity: str | None = None
    camera: str | None = None
    track: str | None = None
    source: StrPath | None = None
    directory: StrPath | None = None
    since: Time | None = None
    until: Time | None = None
    before: Time | None = None
    missing: bool = False
    exact: bool = False  # select no other spelling of a name
    all_matches: bool = False  # --all: select every candidate of an ambiguous name

    def __post_init__(self) -> None:
        if not (self.filters or self.is_timed or self.missing):
            raise UserError(
                "no condition selects the rows to remove; pass --identity, --camera, --track, "
                "--source, --directory, --before or --missing"
            )
        for option, value in self.filters.items():
            if not value:
                raise UserError(
                    f"--{option} is an empty name, which would select every row that has no "
                    f"{option}; pass a name"
                )

    @property
    def names(self) -> dict[str, str]:
        """The labels that are set, in Unicode NFC, by column."""
        values = {"identity": self.identity, "camera": self.camera, "track": self.track}
        return {
            column: normalize_label(str(name))
            for column, name in values.items()
            if name is not None
        }

    @property
    def filters(self) -> dict[str, str]:
        """`names`, and the source and the directory if they are set."""
        paths = {"source": self.source, "directory": self.directory}
        return self.names | {name: str(path) for name, path in paths.items() if path is not None}

    @property
    def is_timed(self) -> bool:
        """Whether any time bound is set."""
        return any(bound is not None for bound in (self.since, self.until, self.before))


def select_rows(store: Store, conditions: RemovalConditions) -> tuple[GalleryRows, int]:
    """Return the rows that meet `conditions`, and the number skipped since they have no time.

    Unless `conditions.exact`, a name also selects its other spellings; see `ambiguity`.
    """
    spellings = {
        column: _find_spellings(store, column, name, conditions.exact)
        for column, name in conditions.names.items()
    }
    slots = store.get_image_slots()
    for column, names in spellings.items():
        slots = np.intersect1d(slots, find_slots(store, column, names))
    if conditions.source is not None:
        slots = slots[match_source(store.get_rows(slots).sources, conditions.source)]
    if conditions.directory is not None:
        slots = slots[match_directory(store.get_rows(slots).labels.paths, conditions.directory)]
    untimed_count = 0
    if conditions.is_timed:
        bounds = conditions.since, conditions.until, conditions.before
        time_range = get_time_range(store, spellings.get("camera", ()), *bounds)
        untimed = find_slots_outside(store, time_range.comparable)
        warn_of_untimed(untimed_count := int(np.isin(slots, untimed).sum()))
        in_range = filter_slots(store, "images", span=time_range.span)
        slots = np.intersect1d(slots, in_range)
    if conditions.missing:
        missing_slots = find_missing_slots(store)
        slots = np.intersect1d(slots, missing_slots)
        require_mounted(store, missing_slots, slots)
    return store.get_rows(slots), untimed_count


def get_names(rows: GalleryRows, column: str) -> np.ndarray:
    """Return the labels of `rows` in the database's `column`, in Unicode NFC."""
    return np.array(list(map(normalize_label, getattr(rows.labels, LABEL_COLUMNS[column]))), object)


def _find_spellings(store: Store, column: str, name: str, exact: bool) -> list[str]:
    """Return the values of `column` that are `name`, or unless `exact` another spelling of it."""
    values = list_labels(store, column)
    if exact or name == JUNK:
        return [value for value in values if normalize_label(value) == name]
    key = get_spelling_key(name)
    return [
        value
        for value in values
        if value != JUNK and get_spelling_key(normalize_label(value)) == key
    ]
