"""The one parser of times, for tables, patterns, options and galleries.

A time is stored as canonical text: a number or an ISO 8601 date that needs no context to be read.
`columns` parses it from any supported format, with `dates` and `numbers`. `canonical` converts it
to seconds and to its `Clock`. `options` parses an option's value against the clocks of the data.
"""

from greyreid.core.data.times.canonical import (
    Clock,
    ClockType,
    add_seconds,
    get_clock,
    get_clocks,
    require_comparable,
    to_seconds,
)
from greyreid.core.data.times.columns import TimeError, parse_times
from greyreid.core.data.times.options import parse_bound, parse_time

__all__ = [
    "Clock",
    "ClockType",
    "TimeError",
    "add_seconds",
    "get_clock",
    "get_clocks",
    "parse_bound",
    "parse_time",
    "parse_times",
    "require_comparable",
    "to_seconds",
]
