"""`data index`: builds a CSV table by matching image paths against a pattern."""

import os
import unicodedata
from pathlib import Path

from greyreid.core.data.output_tables import TABLE_OUTPUT, write_rows
from greyreid.core.data.path_patterns import PathPattern
from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.readers.tables import FIELD_BY_COLUMN
from greyreid.core.data.readers.traversal import require_images
from greyreid.core.data.table import ImageTable
from greyreid.core.data.times import TimeError, parse_times
from greyreid.core.runtime.errors import UserError, format_item_list
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)


def index_folder(folder: StrPath, pattern: str, out: StrPath) -> ImageTable:
    """Write a CSV table of the images below a directory, with labels parsed from their paths.

    Images that do not match are excluded, with a warning.

    Args:
        folder: The directory to search, recursively.
        pattern: Must match an image's full path relative to `folder`, as `{camera}/{track}/*`
            does. `{name}` matches within one path component, `{name:4}` matches four characters,
            and `*` matches any text. The names are identity, camera, track, time, date, split,
            upper_color and lower_color.
        out: The CSV file to write. It may replace only an unedited table that greyreid wrote.

    Returns:
        The table's rows, with absolute paths.

    Raises:
        UserError: `pattern` is invalid or matches no image, a time is invalid, or `out` cannot
            be replaced.
    """
    path_pattern, root = PathPattern(pattern), os.path.join(os.path.abspath(folder), "")
    TABLE_OUTPUT.validate_target(out)
    paths, unmatched_names = [], []
    columns: dict[str, list[str]] = {name: [] for name in path_pattern.field_names}
    for path in require_images(Path(root)):
        relative_path = unicodedata.normalize("NFC", path[len(root) :])
        if values := path_pattern.match_path(relative_path):
            paths.append(path)
            for name, value in values.items():
                columns[name].append(normalize_label(value))
        else:
            unmatched_names.append(relative_path)
    if not paths:
        heading = (
            f"no image matches --pattern {pattern!r}. It must match the full path relative to "
            f"{folder}, such as:"
        )
        raise UserError(format_item_list(heading, unmatched_names, max_items=3))
    if unmatched_names:
        heading = f"{len(unmatched_names):,} images do not match --pattern, and are excluded:"
        logger.warning(format_item_list(heading, unmatched_names))

    if time_columns := [columns.pop(name) for name in ("date", "time") if name in columns]:
        texts = list(map(" ".join, zip(*time_columns, strict=True)))
        try:
            columns["time"] = parse_times(texts)
        except TimeError as error:
            raise UserError(f"{paths[texts.index(error.text)]}: {error}") from None
    table_columns, extra_columns = {}, {}
    for name, column in columns.items():
        if name in FIELD_BY_COLUMN:
            table_columns[FIELD_BY_COLUMN[name]] = column
        else:
            extra_columns[name] = column
    rows = ImageTable.from_columns(paths, **table_columns)
    write_rows(out, rows, extra_columns)
    return rows
