"""The exception for invalid input, and formatting of messages that are safe on a terminal."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Control characters, line separators, bidirectional overrides, and undecodable file name bytes.
CONTROL_CHARACTER_RANGES = r"\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


class UserError(ValueError):
    """Invalid input or settings. The message names the cause and the fix.

    The command line prints it and exits with 2. Any other exception is a bug.
    """

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


class _EscapedText(str):
    """Text that is already escaped, and whose remaining line breaks are intentional."""


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character replaced by its escape sequence."""
    if isinstance(text, _EscapedText):
        return text
    return re.sub(f"[{CONTROL_CHARACTER_RANGES}]", lambda match: ascii(match[0])[1:-1], text)


def join_lines(texts: Iterable[str]) -> str:
    """Escape each of `texts`, and join them with line breaks that later escaping preserves."""
    return _EscapedText("\n".join(map(escape_control_characters, texts)))


def summarize_error(error: Exception) -> str:
    """Return the first line of a library's `error`, truncated to 300 characters."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def format_item_list(heading: str, items: Iterable[object], max_items: int | None = 10) -> str:
    """Format `heading` above one line for each of the first `max_items` items; None lists all."""
    item_lines = [f"  {item}" for item in items]
    visible_lines = item_lines[:max_items]
    if omitted_count := len(item_lines) - len(visible_lines):
        visible_lines.append(f"  and {omitted_count:,} more")
    return join_lines([heading, *visible_lines])


@contextmanager
def translate_file_errors(action: str, path: object) -> Iterator[None]:
    """Convert an `OSError` in the block to `UserError("cannot {action} {path}: {reason}")`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action} {path}: {error.strerror or error}") from None
