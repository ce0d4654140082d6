"""Decodes CSV cells as spreadsheets save them, and encodes cells so that they round-trip."""

import os
import re
import sys
import unicodedata
from urllib.parse import quote, unquote

from greyreid.core.data.table import JUNK
from greyreid.core.runtime.errors import CONTROL_CHARACTER_RANGES

# What a spreadsheet saves in place of a long number or a failed formula.
CORRUPTED_VALUE = re.compile(r"\d([.,]\d+)?E\+\d\d|#(N/A|REF!|VALUE!|NAME\?|DIV/0!|#+)")

# A spreadsheet evaluates such a cell as a formula, unless an apostrophe precedes it.
_FORMULA = re.compile(r"'*(?:[=+@]|-(?!\d+$))")
# For cells copied from a user's table. Signed numbers and ="007" compute nothing, so they stay.
_UNESCAPED_FORMULA = re.compile(r'(?![-+][\d.,]*(?:[eE][-+]?\d+)?%?\Z|="[^"]*"\Z)\s*[-=+@]')
# The rest of a cell with this prefix is percent-encoded, and is not parsed as a number.
_LITERAL_PREFIX = "'%"
_CHARACTER_TO_ENCODE = re.compile(rf"[%\\{CONTROL_CHARACTER_RANGES}]|\s$")
_CANONICAL_LABEL = re.compile(r"\w+|[a-z][\w .-]*\w", re.ASCII | re.IGNORECASE)  # the fast path
_UNPRINTABLE_CHARACTER = re.compile(f"[{CONTROL_CHARACTER_RANGES}]")
_INVISIBLE_CHARACTERS = {0: None, 0xA0: " ", 0x200B: None, 0x200E: None, 0x200F: None, 0xFEFF: None}


def normalize_label(text: str) -> str:
    """Return `text` in Unicode NFC, interned, and without invisible characters."""
    return sys.intern(unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS)))


def read_path(cell: str) -> str:
    """Return the path in `cell`. Backslashes become slashes, unless the cell is percent-encoded."""
    cell = cell.strip()
    if cell[:1] != "'":
        return cell.replace("\\", "/")
    if cell.startswith(_LITERAL_PREFIX):
        return unquote(cell.removeprefix(_LITERAL_PREFIX), errors="surrogateescape")
    return _unescape_formula(cell).replace("\\", "/")


def read_text(cell: str) -> str:
    """Return the normalised and unescaped text in `cell`, without interpreting numbers."""
    if cell.startswith(_LITERAL_PREFIX):
        return read_path(cell)
    text = normalize_label(cell).strip()
    string_formula = re.fullmatch(r'="(.*)"', text)  # the usual way to preserve leading zeros
    return string_formula[1] if string_formula else _unescape_formula(text)


def read_label(cell: str) -> str:
    """Return the label in `cell`, with integers canonical: 1200.0 and 1,200 both give "1200"."""
    if _CANONICAL_LABEL.fullmatch(cell):
        return cell
    text = read_text(cell)
    if cell.startswith(_LITERAL_PREFIX):
        return normalize_label(text)
    number = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-1([.,]0+)?|\(1\)|1-", number):
        return JUNK
    if re.fullmatch(r"[1-9]\d{0,2}([, ]\d{3})+", number):
        return re.sub(r"\D", "", number)
    # 1.000 is 1 or 1000, depending on the locale, so it is not converted.
    if integer := re.fullmatch(r"(-?\d+)(?!\.000$)([.,]0+)?", number):
        return integer[1]
    if scientific := re.fullmatch(r"(-?\d)(?:[.,](\d+))?e\+(\d\d)", number, re.IGNORECASE):
        first_digit, decimals, exponent = scientific[1], scientific[2] or "", int(scientific[3])
        if len(decimals) >= exponent and not decimals[exponent:].strip("0"):  # it is exact
            return first_digit + decimals[:exponent]
    return text


def encode_cell(value: object, is_path: bool) -> object:
    """Return a cell that is no formula and that decodes to `value`. Non-strings are unchanged.

    `is_path` selects the decoder: `read_path` if true, and otherwise `read_label`.
    """
    if not isinstance(value, str) or not value:
        return value
    value = value if is_path else normalize_label(value)
    cell = f"'{value}" if _FORMULA.match(value) else value
    decoded = read_path(cell) if is_path else read_label(cell)
    is_safe = not _UNPRINTABLE_CHARACTER.search(value) and not CORRUPTED_VALUE.fullmatch(value)
    if decoded == value and is_safe:
        return cell
    encoded = _CHARACTER_TO_ENCODE.sub(lambda match: quote(os.fsencode(match[0]), safe=""), value)
    return _LITERAL_PREFIX + encoded


def escape_formula(cell: str) -> str:
    """Return the raw `cell`, with a leading apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if _UNESCAPED_FORMULA.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
