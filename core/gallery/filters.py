"""Resolves camera names and time bounds to the rows of a store that they select."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.table import JUNK
from greyreid.core.data.times import Clock, ClockType, get_clock, parse_bound, parse_time
from greyreid.core.data.times.canonical import MIN_UNIX_SECONDS
from greyreid.core.gallery.lookup import (
    Span,
    StoredTrack,
    filter_slots,
    find_slots,
    find_slots_outside,
    get_track_slots,
    list_cameras,
)
from greyreid.core.gallery.store import Store, Table
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

Time = str | float

_MAX_SECONDS = sys.float_info.max
_MAX_LISTED_CAMERAS = 20


class TimeRange(NamedTuple):
    """The seconds that some bounds select, and the seconds that can be compared with them."""

    span: Span
    comparable: Span


@dataclass(frozen=True)
class RowFilter:
    """The images and tracks that a search may return. Junk is always excluded."""

    cameras: tuple[str, ...] = ()  # empty for all
    excluded_cameras: tuple[str, ...] = ()
    span: Span | None = None
    excluded_track: StoredTrack | None = None

    @classmethod
    def from_options(
        cls, store: Store, camera: Any, not_camera: Any, since: Time | None, until: Time | None
    ) -> Self:
        """Resolve the options of `search` against the cameras and clocks of `store`."""
        cameras = [c for name in _list_names(camera) for c in require_cameras(store, name)]
        excluded_cameras: list[str] = []
        for name in _list_names(not_camera):
            excluded_cameras += (spellings := find_cameras(store, name))
            if not spellings:
                logger.warning(f"the gallery has no camera {name!r} to exclude.")
        row_filter = cls(tuple(cameras), tuple(excluded_cameras))
        if since is None and until is None:
            return row_filter
        time_range = get_time_range(store, cameras, since, until)
        warn_of_untimed(row_filter._count_untimed(store, time_range.comparable))
        return replace(row_filter, span=time_range.span)

    def get_mask(self, store: Store, table: Table, untracked_only: bool = False) -> np.ndarray:
        """Return a cached bool array that is true for the slots of `table` that pass."""
        key = self, table, untracked_only
        return store.get_cached(key, lambda: self._compute_mask(store, table, untracked_only))

    def _compute_mask(self, store: Store, table: Table, untracked_only: bool) -> np.ndarray:
        if untracked_only or self.cameras or self.span:
            mask = np.zeros(store.get_slot_count(table), bool)
            mask[filter_slots(store, table, self.cameras, self.span, untracked_only)] = True
        else:
            mask = store.get_used_mask(table)
        mask[find_slots(store, "identity", [JUNK], table)] = False
        mask[find_slots(store, "camera", self.excluded_cameras, table)] = False
        if track := self.excluded_track:
            mask[track.slot if table == "tracks" else get_track_slots(store, track)] = False
        return mask

    def _count_untimed(self, store: Store, comparable: Span) -> int:
        """Return the number of images that pass, and whose seconds are outside `comparable`."""

        def count_images() -> int:
            slots = find_slots_outside(store, comparable)
            return int(self.get_mask(store, "images")[slots].sum()) if len(slots) else 0

        return store.get_cached((self, comparable), count_images)


def find_cameras(store: Store, camera: str) -> list[str]:
    """Return the cameras that are `camera` in any letter case, if one is spelt exactly so."""
    camera, names = normalize_label(camera), list_cameras(store)
    if camera not in map(normalize_label, names):
        return []
    return [name for name in names if normalize_label(name).casefold() == camera.casefold()]


def require_cameras(store: Store, camera: str) -> list[str]:
    """As `find_cameras`, but refuse an unknown name, which would look like an empty result."""
    if cameras := find_cameras(store, camera):
        return cameras
    names = list_cameras(store)
    if len(names) > _MAX_LISTED_CAMERAS:
        names = [*names[:_MAX_LISTED_CAMERAS], "…"]
    available = f"it has {', '.join(names)}" if names else "it has no camera labels"
    raise UserError(f"the gallery has no camera {camera!r}; {available}")


def get_time_range(
    store: Store,
    cameras: Sequence[str],
    since: Time | None,
    until: Time | None,
    before: Time | None = None,
) -> TimeRange:
    """Parse the time bounds on the clock of `store`. Only `before` is exclusive.

    Format 1 accepted incomparable types of time together. There, the bounds are read on the
    clock of `cameras`, and they apply either to the elapsed seconds or to the dates.
    """
    clocks = store.get_cached("clocks", store.get_clocks)
    if cameras and len({clock.clock_type for clock in clocks}) > 1:
        clocks = store.get_cached(
            ("clocks", *cameras), lambda: store.scan_clocks(cameras) or clocks
        )
    comparable = -_MAX_SECONDS, _MAX_SECONDS
    elapsed_clocks = {clock for clock in clocks if clock.clock_type is ClockType.ELAPSED}
    if elapsed_clocks and clocks != elapsed_clocks:
        if any(_is_elapsed(bound) for bound in (since, until, before)):
            clocks, comparable = elapsed_clocks, (-_MAX_SECONDS, MIN_UNIX_SECONDS)
        else:
            clocks, comparable = clocks - elapsed_clocks, (MIN_UNIX_SECONDS, _MAX_SECONDS)
    first, last = comparable
    if since is not None:
        first = parse_bound(since, clocks, "--since")
    if until is not None:
        last = parse_bound(until, clocks, "--until", is_end=True)
    if before is not None:
        last = min(last, math.nextafter(parse_bound(before, clocks, "--before"), -math.inf))
    if not clocks and store.get_slot_count("images"):
        raise UserError("the gallery has no times; embed a table that has the column `time`")
    if first > last and since is not None:
        end = before if until is None else until
        raise UserError(f"--since {since} is after {end}, so the time range is empty")
    return TimeRange((max(first, comparable[0]), min(last, comparable[1])), comparable)


def warn_of_untimed(count: int) -> None:
    """Report that a time filter skips `count` images, unless that is 0."""
    if count:
        logger.warning(
            f"{count:,} images have no time to compare with, so the time filter skips them."
        )


def _is_elapsed(bound: Time | None) -> bool:
    """Return whether `bound` is elapsed seconds, as opposed to a date such as 20270105."""
    if bound is None or get_clock(str(bound)) is None:
        return False
    return get_clock(parse_time(bound, "the bound")) == Clock(ClockType.ELAPSED)


def _list_names(cameras: Any) -> list[str]:
    """Return the value of a camera option, which is None, one name or several, as a list."""
    return list(map(str, [cameras] if np.isscalar(cameras) else cameras or ()))
