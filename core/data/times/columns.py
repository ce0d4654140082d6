"""Parses a column of times. Ambiguous cells are resolved by the format of the other cells."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from greyreid.core.data.times import dates, numbers
from greyreid.core.data.times.canonical import (
    ISO_DATE,
    NUMBER,
    Texts,
    get_clock,
    scan_clocks,
)
from greyreid.core.runtime.errors import UserError

_MISSING = {"", "nat", "nan", "na", "n/a", "#n/a", "<na>", "none", "null", "\\n", "-"}
_MAX_LENGTH = 100  # characters
_FORMAT_HINT = "write seconds, or a date such as 2027-01-05T14:30:00 or 2027-01-05T14:30:00+09:00"
_MONTH_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_COMPACT_DAY = re.compile(rf"(199\d|20\d\d){_MONTH_DAY}")
# YYYYMMDDhh, the same to a hundredth of a second, or YYMMDDhhmm: each is also a Unix time.
_DATE_OR_UNIX = re.compile(
    rf"20\d\d{_MONTH_DAY}([01]\d|2[0-3])(\d{{6}})?|[2-9]\d{_MONTH_DAY}([01]\d|2[0-3])[0-5]\d"
)

type _Parser = Callable[[str], str | None]


class TimeError(UserError):
    """A time that cannot be read. The caller adds the location of `text`, such as its line."""

    def __init__(self, text: str, problem: str) -> None:
        super().__init__(f"the time {text[:_MAX_LENGTH]!r} {problem}")
        self.text, self.problem = text, problem


def parse_times(texts: Texts, unit: numbers.Unit | None = None) -> list[str]:
    """Return the canonical text of each of `texts`; a missing value, such as NaT, becomes "".

    A text that is already canonical is returned unchanged.

    Args:
        texts: One column, in any supported format.
        unit: That of the column's numbers, where its header states one.

    Raises:
        TimeError: A text is invalid or ambiguous, or cannot be compared with the others.
    """
    column = list(texts)
    clocks = scan_clocks(column)
    if None in clocks or "E+" in "".join(column):
        column = _replace_texts(column, _canonicalize_texts(dict.fromkeys(column)))
        clocks = scan_clocks(column)
    try:
        converted = _convert_numbers(list(filter(None, column)), unit)
    except TimeError as error:
        raise TimeError(texts[column.index(error.text)], error.problem) from None
    if converted:
        column = _replace_texts(column, converted)
        clocks = scan_clocks(column)
    clock_types = [clock.clock_type for clock in clocks if clock]
    if None in clocks or not all(other.is_comparable(clock_types[0]) for other in clock_types):
        _check_clocks(texts, column)
    return column


def _replace_texts(column: list[str], replacements: Mapping[str, str]) -> list[str]:
    return list(map(replacements.get, column, column))


def _canonicalize_texts(texts: Iterable[str]) -> dict[str, str]:
    """Return each of the distinct `texts` as an ISO date, a plain number or ""."""
    parsed, date_texts, number_texts = {}, {}, {}
    for text in texts:
        cleaned = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        cleaned = " ".join(cleaned.split()).removeprefix("'")
        if len(cleaned) > _MAX_LENGTH:
            raise TimeError(text, f"has more than {_MAX_LENGTH} characters; {_FORMAT_HINT}")
        if numbers.is_rounded(cleaned):
            raise TimeError(text, "was rounded by a spreadsheet; save the column again as text")
        if cleaned.lower() in _MISSING:
            parsed[text] = ""
        elif ISO_DATE.fullmatch(cleaned) and get_clock(cleaned):
            parsed[text] = cleaned
        elif duration := numbers.parse_duration(cleaned):
            parsed[text] = duration
        elif any(numbers.parse_number(cleaned, mark) for mark in numbers.DECIMAL_MARKS):
            number_texts[text] = cleaned
        else:
            date_texts[text] = cleaned
    marks = (".",) if all(map(NUMBER.fullmatch, number_texts.values())) else numbers.DECIMAL_MARKS
    number_parsers: dict[str, _Parser] = {
        f"the decimal mark {mark!r}": partial(numbers.parse_number, decimal_mark=mark)
        for mark in marks
    }
    date_parsers: dict[str, _Parser] = {
        f"the order {order}": partial(dates.parse_date, field_order=order)
        for order in dates.FIELD_ORDERS
    }
    parsed |= _parse_consistently(number_texts, number_parsers)
    return parsed | _parse_consistently(date_texts, date_parsers)


def _parse_consistently(texts: Mapping[str, str], parsers: Mapping[str, _Parser]) -> dict[str, str]:
    """Return the one result of those `parsers` that accept all `texts`.

    Args:
        texts: Cleaned texts, by their originals.
        parsers: The conventions that the column may follow, by their names in messages.
    """
    results: dict[str, dict[str, str]] = {name: {} for name in parsers}
    for text, cleaned in texts.items():
        candidates, causes = list(results), []
        for name in candidates:
            try:
                value = parsers[name](cleaned)
            except ValueError as error:
                value = None
                causes.append(f" ({error})")
            if value:
                results[name][text] = value
            else:
                del results[name]
        if not results:
            context = f" in {candidates[0]} of earlier rows" if candidates != list(parsers) else ""
            raise TimeError(text, f"cannot be read{context}{''.join(causes[:1])}; {_FORMAT_HINT}")
    (first_name, first), *others = results.items()
    for name, other in others:
        for text in texts:
            if first[text] != other[text]:
                raise TimeError(
                    text,
                    f"is ambiguous: {first[text]} with {first_name}, or {other[text]} with "
                    f"{name}; write the times in one of these two forms",
                )
    return first


def _convert_numbers(texts: list[str], unit: numbers.Unit | None) -> dict[str, str]:
    """Return replacements for the numbers among `texts` whose meaning depends on the column."""
    if not unit and texts:
        if all(map(_COMPACT_DAY.fullmatch, texts)):
            return {text: f"{text[:4]}-{text[4:6]}-{text[6:]}" for text in texts}
        if all(map(_DATE_OR_UNIX.fullmatch, texts)):
            raise TimeError(
                texts[0], f"may be a Unix time, or the digits of a date; {_FORMAT_HINT}"
            )
        if not (unit := numbers.infer_unit(texts)):
            raise TimeError(
                texts[0],
                "may be seconds, or the Excel serial date for "
                f"{numbers.convert_unit(texts[0], 'excel')}; name the column time_s or time_excel",
            )
    if not unit or unit == "s":
        return {}
    converted = {}
    for text in filter(NUMBER.fullmatch, texts):
        try:
            converted[text] = numbers.convert_unit(text, unit)
        except OverflowError:
            raise TimeError(
                text, f"is too large for an Excel serial date; {_FORMAT_HINT}"
            ) from None
    return converted


def _check_clocks(texts: Texts, column: list[str]) -> None:
    """Raise for the first of `texts` that is invalid in `column`, or on an incomparable clock."""
    first_text, first_type = "", None
    for text, canonical in zip(texts, column, strict=True):
        if not canonical:
            continue
        if not (clock := get_clock(canonical)):
            raise TimeError(
                text,
                "is neither a valid YYYYMMDDhhmmss nor a Unix time in seconds, milliseconds, "
                f"microseconds or nanoseconds; {_FORMAT_HINT}",
            )
        if not first_type:
            first_text, first_type = text, clock.clock_type
        elif not first_type.is_comparable(clock.clock_type):
            raise TimeError(
                text,
                f"cannot be compared with the earlier {first_text!r}: they mix "
                f"{clock.clock_type} and {first_type}. Write all times in one form, or state their "
                "unit in the column's name, as in time_ms",
            )
