"""Reads and writes CSV files by column name."""

import csv
import io
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

from greyreid.core.data import table as image_table
from greyreid.core.data.readers import cells
from greyreid.core.data.readers.headers import IMAGE_SUFFIX, Header, find_header, split_line
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import detect_file_type, open_input
from greyreid.core.runtime.outputs import write_atomically

MAX_LINE_LENGTH = 2**16  # characters

_MAX_HEADER_LINE_NUMBER = 50
_MAX_HEADERLESS_LINE_LENGTH = 4200  # a path of up to 4,096 characters, and a label
_ROW_CHUNK_SIZE = 256

_NumberedRow = tuple[int, list[str]]  # a line number, and the row's cells


@dataclass(frozen=True)
class CsvTable:
    """The requested columns of a CSV file, decoded.

    Attributes:
        path: The file.
        header: Its header row.
        column_indices: The index in `header` of each requested column that exists, by name.
        columns: The N values of each of those columns, by name.
        line_numbers: The 1-based line on which each of the N rows starts.
    """

    path: Path
    header: Header
    column_indices: dict[str, int]
    columns: dict[str, list[str]]
    line_numbers: Sequence[int]

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    @property
    def ignored_titles(self) -> list[str]:
        """The titles of the columns that were not read."""
        used = self.column_indices.values()
        return [title for i, title in enumerate(self.header.titles) if title and i not in used]

    def get_title(self, name: str) -> str:
        """Return the title that the column `name` has in the file."""
        return self.header.titles[self.column_indices[name]]

    def require_values(self, name: str) -> None:
        """Raise `UserError` if the column `name` has an empty cell."""
        if "" in (column := self.columns[name]):
            raise self.make_error(column.index(""), f"no {name}; fill it in or delete the row")

    def make_error(self, row_index: int, problem: str) -> UserError:
        """Return an error that states `problem`, after the file and line of `row_index`."""
        return UserError(f"{self.path}, line {self.line_numbers[row_index]}: {problem}")


def sniff_header(path: Path, key_column: str) -> Header | None:
    """Return the header of `path` that has `key_column`, or None.

    It tolerates other encodings, so that such a table is detected and then rejected by name.
    """
    with open_input(path) as file:
        text = file.read(MAX_LINE_LENGTH).decode("utf-8-sig", "ignore").replace("\0", "")
    return find_header(islice(io.StringIO(text, newline=""), _MAX_HEADER_LINE_NUMBER), key_column)


def read_columns(path: Path, key_column: str, optional_columns: Sequence[str]) -> CsvTable:
    """Read and decode columns of the CSV file `path`, under their names or any alias.

    Args:
        path: A UTF-8 file. Its delimiter is detected.
        key_column: The column that must have a value in every row. If it is "path", the file may
            also be a headerless list of paths, each with an optional identity.
        optional_columns: The columns to read if they exist.

    Raises:
        UserError: The file is malformed. The message names the line.
    """
    if file_type := detect_file_type(path):
        raise UserError(f"{path} is {file_type}; pass a table saved as 'CSV UTF-8', or a directory")
    header, rows = _open_rows(path, key_column)
    column_indices = header.get_column_indices([key_column, *optional_columns], path)
    # A run's table has its labels exactly as they were used, so "1.0" must not become "1".
    read_label = cache(cells.read_text if header.has_digests else cells.read_label)
    decoders: dict[str, Callable[[str], str]] = {
        "path": cells.read_path,
        "time": cells.read_text,
        "date": cache(cells.read_text),
    }
    columns: dict[str, list[str]] = {name: [] for name in column_indices}
    line_numbers = array("q")
    while chunk := list(islice(rows, _ROW_CHUNK_SIZE)):
        chunk_lines, raw_columns = _transpose_rows(path, header, chunk, column_indices[key_column])
        if not chunk_lines:
            continue
        line_numbers.extend(chunk_lines)
        for name, index in column_indices.items():
            columns[name] += map(decoders.get(name, read_label), raw_columns[index])
    table = CsvTable(path, header, column_indices, columns, line_numbers)
    table.require_values(key_column)
    if not header.has_digests:
        _validate_labels(table)
    return table


def read_raw_columns(path: Path) -> tuple[Header, list[str], list[tuple[str, ...]]]:
    """Return the header of `path`, its decoded image paths, and every column undecoded."""
    header, rows = _open_rows(path, "path")
    path_index = header.find_columns("path")[0]
    _, columns = _transpose_rows(path, header, list(rows), path_index)
    return header, list(map(cells.read_path, columns[path_index])), columns


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` under `header` to `path` atomically, so that every string round-trips."""
    with write_atomically(path) as temporary_path:
        write_csv(temporary_path, header, encode_rows(header, rows))


def encode_rows(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[list[object]]:
    """Yield `rows` with each string encoded for its column in `header`."""
    encode_label = cache(partial(cells.encode_cell, is_path=False))
    encode_path = partial(cells.encode_cell, is_path=True)
    encoders = [encode_path if title == "path" else encode_label for title in header]
    for row in rows:
        yield [
            encoder(cell) if isinstance(cell, str) else cell
            for encoder, cell in zip(encoders, row, strict=True)
        ]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and the already encoded `rows` to `path`, not atomically."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cells.escape_formula, header))
        writer.writerows(rows)


def _open_rows(path: Path, key_column: str) -> tuple[Header, Iterator[_NumberedRow]]:
    """Return the header that has `key_column`, and the rows below it."""
    if header := sniff_header(path, key_column):
        return header, _read_rows(path, header)
    _require_headerless_list(path, key_column)
    return Header(0, " ", ["path", "identity"]), _read_headerless_rows(path)


def _read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`, enforcing the limits on their length and number."""
    with open_input(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        try:
            line_number, lines = 0, iter(partial(text.readline, MAX_LINE_LENGTH + 1), "")
            for line_number, line in enumerate(islice(lines, image_table.MAX_ROWS + 2), 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{path}, line {line_number}: longer than the limit of "
                        f"{MAX_LINE_LENGTH:,} characters"
                    )
                yield line
            image_table.check_row_limit(line_number - 1, path)
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None


def _read_rows(path: Path, header: Header) -> Iterator[_NumberedRow]:
    """Yield the non-blank rows below `header`."""
    lines = islice(_read_lines(path), header.line_number, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    line_number = header.line_number + 1
    try:
        for row in reader:
            next_line_number = header.line_number + reader.line_num + 1
            is_multiline = next_line_number > line_number + 1
            if is_multiline and any(_contains_rows(cell, header) for cell in row):
                raise csv.Error("a quote is not closed, so its cell includes the following rows")
            if "".join(row).strip():
                yield line_number, row
            line_number = next_line_number
    except csv.Error as error:
        cause = "a quote is not closed" if "field limit" in str(error) else error
        raise UserError(f"{path}, line {line_number}: {cause}") from None


def _transpose_rows(
    path: Path, header: Header, rows: list[_NumberedRow], key_index: int
) -> tuple[list[int], list[tuple[str, ...]]]:
    """Return the line numbers and the columns of `rows`, padded and without repeated headers."""
    titles = header.titles
    column_count, key_title = len(titles), titles[key_index]
    line_numbers, data_rows = [], []
    for line_number, row in rows:
        if len(row) != column_count:
            if "".join(row[column_count:]).strip():
                raise UserError(
                    f"{path}, line {line_number}: more cells than the header's {column_count}; "
                    f"put double quotes around text that contains {header.delimiter!r}"
                )
            row = row[:column_count] + [""] * (column_count - len(row))
        if key_title not in row[key_index] or [cell.strip(" \t\ufeff") for cell in row] != titles:
            line_numbers.append(line_number)
            data_rows.append(row)
    return line_numbers, list(zip(*data_rows, strict=True))


def _contains_rows(cell: str, header: Header) -> bool:
    """Return whether the continuation lines of `cell` resemble rows, and not free text."""
    continuation_lines = cell.splitlines()[1:]
    if header.find_columns("path"):
        return any(map(IMAGE_SUFFIX.search, continuation_lines))
    return any(header.delimiter in line for line in continuation_lines)


def _require_headerless_list(path: Path, key_column: str) -> None:
    """Raise `UserError` unless `path`, which has no header, starts with an image path."""
    first_line = next(filter(None, map(str.strip, _read_lines(path))), None)
    if first_line is None:
        raise UserError(f"{path} is empty")
    if key_column != "path" or not IMAGE_SUFFIX.search(first_line):
        first_row = max((split_line(first_line, delimiter) for delimiter in ",;\t|"), key=len)
        raise UserError(
            f"{path} has no header row with a column named {key_column}; its first row has "
            f"{', '.join(map(repr, first_row[:20])):.500}. Rename a column, or add a header row"
        )


def _read_headerless_rows(path: Path) -> Iterator[_NumberedRow]:
    """Yield a path and an identity, which may be empty, for each non-blank line."""
    row_pattern = re.compile(
        rf'"?(?P<path>.*?{IMAGE_SUFFIX.pattern})"?[\s,;|]*(?P<label>[^\s,;|]*)', re.IGNORECASE
    )
    for line_number, line in enumerate(_read_lines(path), 1):
        if match := len(line) < _MAX_HEADERLESS_LINE_LENGTH and row_pattern.fullmatch(line.strip()):
            yield line_number, [match["path"], match["label"].strip('"')]
        elif line.strip():
            raise UserError(
                f"{path}, line {line_number}: without a header, each line must be an image path "
                "and an optional identity. Add a header row, such as path,identity,camera"
            )


def _validate_labels(table: CsvTable) -> None:
    """Raise `UserError` for a label that an unclosed quote or a spreadsheet has corrupted."""
    for name in ("identity", "camera", "track", "upper_color", "lower_color"):
        column = table.columns.get(name, [])
        for text in dict.fromkeys(column):
            if "\n" in text or "\r" in text:
                problem = f"the {name} spans several lines; check for an unclosed quote"
            elif cells.CORRUPTED_VALUE.fullmatch(text):
                problem = (
                    f"a spreadsheet has turned the {name} into {text}; restore the values, and "
                    "format the column as text"
                )
            else:
                continue
            raise table.make_error(column.index(text), problem)
