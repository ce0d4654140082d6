"""The common output of the format readers: rows of text, and the role of each column."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from greyreid.core.data.video.boxes.columns import Columns
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import open_input

MAX_BYTES = 2**30

Row = tuple[int | str, list[str]]  # its line number or other location, and its cells


@dataclass(frozen=True)
class BoxSource:
    """A tracker's output, ready to be parsed."""

    path: Path
    box_format: str
    columns: Columns
    rows: Iterable[Row]  # all with the same number of cells
    # The number of the video's first frame: the only candidate, or the first unless the frame
    # numbers rule it out. With no candidate, the frame numbers must determine it.
    first_frame_candidates: tuple[int, ...]
    has_header: bool = True  # or any other statement of the columns' meaning
    last_frame: int = 0  # that the tracker is known to have seen

    def format_location(self, location: int | str) -> str:
        """Return where a row is, for messages."""
        return f"{self.path}, line {location}" if isinstance(location, int) else location


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of the text file `path`."""
    with open_input(path) as file:
        require_size_limit(os.fstat(file.fileno()).st_size, path)
        try:
            yield from io.TextIOWrapper(file, "utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None


def require_size_limit(byte_count: int, path: Path) -> None:
    """Raise `UserError` if `byte_count`, the size of `path`, exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes; split it")
