"""Rejects a removal whose labels may denote several identities, and lists the options for each."""

import os
import re
import shlex
from dataclasses import replace

import numpy as np

from greyreid.core.data.table import JUNK, ImageTable, group_rows_by_code
from greyreid.core.data.times import ClockType, get_clock
from greyreid.core.data.tracks import NO_TIME, group_tracks, to_sortable_seconds
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.selection import RemovalConditions, get_names
from greyreid.core.gallery.sources import (
    get_root_directories,
    get_source_path,
    is_recorded,
    match_directory,
)
from greyreid.core.runtime.errors import UserError, join_lines

MAX_LISTED = 20

# Such as 7, p7, person-00001 or B, which every run assigns from the start...
_SERIAL_NAME = re.compile(r".*\d\W*|[a-z]", re.IGNORECASE | re.DOTALL)
# ...unless it holds a run's id, a UUID, a date or a long badge number.
_UNIQUE_TOKEN = re.compile(r"[0-9a-f]{8}", re.IGNORECASE)
_ZERO_PADDING = re.compile(r"(?<![0-9a-z])0{3,}(?=\d+$)", re.IGNORECASE)
_MAX_RUN_GAP_SECONDS = 6 * 3600  # for rows with no recorded source


def require_unambiguous(rows: GalleryRows, conditions: RemovalConditions) -> None:
    """Raise a `UserError` that lists the candidates, unless `rows` are one exact match."""
    if conditions.all_matches or not conditions.names or not len(rows):
        return
    keys = [get_names(rows, column) for column in conditions.names]
    causes = [
        f"{column} {name!r} is spelt {' and '.join(map(repr, sorted(set(names))))}"
        for (column, name), names in zip(conditions.names.items(), keys, strict=True)
        if set(names) != {name}
    ]
    has_variants = bool(causes)
    if conditions.track is not None:
        keys.append(_get_track_ids(rows))
        if keys[-1].any():
            causes.append(f"{keys[-1].max() + 1:,} tracks are named {conditions.names['track']!r}")
    if is_serial_name(identity := conditions.names.get("identity", "")):
        keys.append(_get_run_ids(rows))
        if keys[-1].any():
            causes.append(
                f"{keys[-1].max() + 1:,} sources use the identity {identity!r}, and each may have "
                "numbered its identities separately"
            )
    if causes:
        candidates = group_rows_by_code(_get_group_ids(*keys))
        raise UserError(_format_refusal(rows, candidates, conditions, causes, has_variants))


def is_serial_name(identity: str) -> bool:
    """Return whether unrelated sources are likely to reuse `identity` for different individuals."""
    is_unique = _UNIQUE_TOKEN.search(_ZERO_PADDING.sub("", identity))
    return identity != JUNK and bool(_SERIAL_NAME.fullmatch(identity)) and not is_unique


def describe_rows(labels: ImageTable) -> str:
    """Return the count, the identities, the times and the directory of `labels`, in one line."""
    parts = [f"{len(labels):,} images"]
    if identities := sorted(set(labels.identities) - {""}):
        parts.append(f"of {', '.join(identities)}")
    if time_span := _get_time_span(labels):
        parts.append("from {} to {}".format(*time_span))
    if directory := _get_common_directory(labels):
        parts.append(f"in {directory}")
    return " ".join(parts)


def _get_group_ids(*columns: np.ndarray) -> np.ndarray:
    """Return an id from 0 for each row, which is equal where all `columns` are."""
    ids: dict[tuple[object, ...], int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in zip(*columns, strict=True)])


def _get_source_ids(rows: GalleryRows) -> np.ndarray:
    """Return an id for each row's recorded source, or if it has none for its root directory."""
    has_source = np.array(list(map(is_recorded, rows.sources)))
    return _get_group_ids(rows.sources, np.where(has_source, "", get_root_directories(rows.labels)))


def _get_run_ids(rows: GalleryRows) -> np.ndarray:
    """As `_get_source_ids`. Rows with no recorded source are also split at long gaps in time."""
    seconds, periods = to_sortable_seconds(rows.labels.times), np.full(len(rows), -1)
    timed = np.flatnonzero((seconds > NO_TIME) & [not is_recorded(s) for s in rows.sources])
    order = timed[seconds[timed].argsort()]
    periods[order] = np.cumsum(np.diff(seconds[order], prepend=NO_TIME) > _MAX_RUN_GAP_SECONDS)
    return _get_group_ids(_get_source_ids(rows), periods)


def _get_track_ids(rows: GalleryRows) -> np.ndarray:
    """Return an id for each row's track. A track's junk or unlabelled images do not split it."""
    labels = rows.labels
    identities = np.full(len(rows), "", object)
    order, starts = group_tracks(replace(labels, identities=identities))
    track_ids = np.empty(len(rows), int)
    track_ids[order] = starts.searchsorted(np.arange(len(rows)), "right")
    # Only dates can show that a track continues from one source into the next.
    clocks = map(get_clock, labels.times)
    is_dated = [clock is not None and clock.clock_type is not ClockType.ELAPSED for clock in clocks]
    track_ids = _get_group_ids(track_ids, np.where(is_dated, -1, _get_source_ids(rows)))
    for indices in group_rows_by_code(track_ids):
        if len(set(labels.identities[indices]) - {"", JUNK}) > 1:
            identities[indices] = labels.identities[indices]
    return _get_group_ids(track_ids, identities)


def _format_refusal(
    rows: GalleryRows,
    candidates: list[np.ndarray],
    conditions: RemovalConditions,
    causes: list[str],
    has_variants: bool,
) -> str:
    """Return a message with `causes`, and the options that select each of `candidates`."""
    message = [
        f"nothing was removed, since {'; and '.join(causes)}. Choose with these options, or "
        "remove all that are listed with --all:"
    ]
    for indices in candidates[:MAX_LISTED]:
        arguments = _get_options(rows, indices, conditions)
        if has_variants:
            arguments.append("--exact")
        message += [f"  {shlex.join(arguments)}", f"      {describe_rows(rows.labels[indices])}"]
    if len(candidates) > MAX_LISTED:
        message.append(f"  and {len(candidates) - MAX_LISTED:,} more")
    return join_lines(message)


def _get_options(
    rows: GalleryRows, indices: np.ndarray, conditions: RemovalConditions
) -> list[str]:
    """Return the names of `conditions`, and the options that narrow `rows` to those at `indices`.

    The options describe the candidate itself and not its position in the list, so repeating a
    command can never remove the next candidate.
    """
    labels, choices = rows.labels[indices], []
    for column in ("identity", "camera", "track"):
        names = get_names(rows, column)
        if len(set(names[indices])) == 1 and (name := names[indices[0]]):
            choices.append((column, [f"--{column}", name], names == name))
    if len(set(rows.sources[indices])) == 1 and (source := rows.sources[indices[0]]):
        path = get_source_path(source)
        is_path_reused = sum(get_source_path(name) == path for name in set(rows.sources)) > 1
        arguments = ["--source", source if is_path_reused else path]
        choices.append(("source", arguments, rows.sources == source))
    if directory := _get_common_directory(labels):
        mask = match_directory(rows.labels.paths, directory)
        choices.append(("directory", ["--directory", directory], mask))
    if all(labels.times) and (time_span := _get_time_span(labels)):
        seconds = to_sortable_seconds(rows.labels.times)
        mask = (seconds[indices].min() <= seconds) & (seconds <= seconds[indices].max())
        choices.append(("time", ["--since", time_span[0], "--until", time_span[1]], mask))
    options, is_selected = [], np.ones(len(rows), bool)
    for condition, arguments, mask in choices:
        if condition in conditions.filters or (is_selected & ~mask).any():
            options += arguments
            is_selected &= mask
    return options


def _get_time_span(labels: ImageTable) -> tuple[str, str] | None:
    """Return the first and the last time of `labels`, or None if they have none."""
    seconds = to_sortable_seconds(labels.times)
    timed = np.flatnonzero(seconds > NO_TIME)
    times = labels.times[timed[seconds[timed].argsort()]]
    return (times[0], times[-1]) if len(times) else None


def _get_common_directory(labels: ImageTable) -> str:
    """Return the deepest directory that holds all of `labels`, or "" if a row has no file."""
    if not all(labels.paths):
        return ""
    return os.path.commonpath({os.path.abspath(os.path.dirname(path)) for path in labels.paths})
