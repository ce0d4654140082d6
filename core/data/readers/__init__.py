"""The one reader of data: it indexes a directory, a CSV file or an image as a `DataSet`.

- `layouts` detects the type of input, and `public_layouts` reads the public benchmarks.
- `tables` and `table_splits` interpret a CSV file, which `csv_files`, `headers` and `cells` parse.
- `directory_labels` and `file_names` infer labels from the paths that `traversal` lists.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from greyreid.core.data.readers.layouts import read_layout
from greyreid.core.data.table import JUNK, DataSet, ImageTable
from greyreid.core.runtime.errors import format_item_list, translate_file_errors
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

Sources = StrPath | Sequence[StrPath]  # one dataset, or several


def read_data(
    source: StrPath, quiet: bool = False, ignored_columns: Collection[str] = ()
) -> DataSet:
    """Index the images and labels of `source`, without opening any image.

    Args:
        source: A directory, a CSV file or an image.
        quiet: Log neither the interpretation of `source` nor its warnings.
        ignored_columns: The columns to ignore, if `source` is read from a CSV file.

    Returns:
        The dataset. Labels that `source` does not provide are empty strings.

    Raises:
        UserError: `source` is missing, malformed or ambiguous.
    """
    with translate_file_errors("read", source):
        data = read_layout(Path(os.path.abspath(source)), ignored_columns)
    rows = ImageTable.concat_rows(data.splits.values())
    if (is_junk := rows.identities == JUNK).any():
        data = data.map_splits(lambda split: split[split.identities != JUNK])
        data = replace(data, junk=rows[is_junk])
    data = replace(data, warnings=(*data.warnings, *_check_label_spellings(rows)))
    if not quiet:
        logger.info(format_interpretation(data))
        for warning in data.warnings:
            logger.warning(warning)
    return data


def to_source_list(data: Sources) -> list[StrPath]:
    """Return `data`, which is one path or a sequence of paths, as a list."""
    return [data] if isinstance(data, str | os.PathLike) else list(data)


def format_interpretation(data: DataSet) -> str:
    """Return a sentence that states the layout of `data` and the source of its labels."""
    phrases = list(data.interpretation)
    if len(data.junk):
        phrases.append(f"{len(data.junk):,} junk images (identity {JUNK}) are excluded")
    return f"Read {data.root} ({data.layout}): {'; '.join(phrases)}."


def get_spelling_key(name: str) -> str:
    """Return `name` without case, punctuation and leading zeros. "1-2" and "12" stay distinct."""
    words = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFKC", name).casefold())
    return "".join(f" {word.lstrip('0')} " if word.isdecimal() else word for word in words) or name


def _check_label_spellings(rows: ImageTable) -> list[str]:
    """Return warnings for identities or cameras that may be two spellings of one label."""
    warnings = []
    for column_name, column in [("identities", rows.identities), ("cameras", rows.cameras)]:
        names_by_key = defaultdict(list)
        for name in set(column) - {"", JUNK}:
            names_by_key[get_spelling_key(name)].append(name)
        groups = [sorted(names) for names in names_by_key.values() if len(names) > 1]
        if groups:
            heading = (
                f"these similar names are read as different {column_name}; if they are the same, "
                "use one spelling:"
            )
            warnings.append(
                format_item_list(heading, sorted(" and ".join(map(repr, g)) for g in groups))
            )
    return warnings
