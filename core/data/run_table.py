"""`RUN/data.csv`: the images of a run, with their splits and digests. It is a valid dataset."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from greyreid.core.data.hashes import DIGEST_PATTERN
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.readers.csv_files import read_columns, write_table
from greyreid.core.data.readers.tables import BASE_COLUMNS
from greyreid.core.data.splits import Partition
from greyreid.core.data.table import ImageTable
from greyreid.core.runtime.files import make_corrupt_file_error

RunTableRow = tuple[str, ...]  # one cell for each title in `HEADER`

HEADER = (*BASE_COLUMNS, "split", "validation", "digest")

_FILE_NAME = "data.csv"


def iterate_run_rows(data_partition: Partition) -> Iterator[RunTableRow]:
    """Yield a row for each image of `data_partition`, in the order of `Partition.all_images`."""
    parts = [("train", "yes", data_partition.validation)]
    parts += [(name, "", split) for name, split in data_partition.data.splits.items()]
    for split_name, validation_flag, split in parts:
        for *cells, digest in zip(split.paths, *split.labels, split.digests, strict=True):
            yield (*cells, split_name, validation_flag, digest)


def write_run_table(run_directory: Path, data_partition: Partition) -> None:
    """Write the images of `data_partition` to the table in `run_directory`."""
    images = data_partition.all_images
    optional_columns = {
        "time": images.times,
        "origin_digest": images.origins,
        "labelled_by": images.labelled_by,
    }
    extra_columns = {title: column for title, column in optional_columns.items() if any(column)}
    rows = zip(iterate_run_rows(data_partition), *extra_columns.values(), strict=True)
    write_table(
        run_directory / _FILE_NAME,
        [*HEADER, *extra_columns],
        ((*row, *extra_cells) for row, *extra_cells in rows),
    )


def is_run_table(path: Path) -> bool:
    """Return whether `path` is a run's table, whose labels must be used unchanged to resume."""
    return path.name == _FILE_NAME and path.with_name("run.json").exists()


def read_run_table(run_directory: Path) -> list[RunTableRow]:
    """Return the rows of the table in `run_directory`. Raises `UserError` if it is corrupt."""
    path = run_directory / _FILE_NAME
    columns = read_columns(path, HEADER[0], HEADER[1:]).columns
    if len(columns) < len(HEADER) or not all(
        map(re.compile(DIGEST_PATTERN).fullmatch, columns["digest"])
    ):
        raise make_corrupt_file_error(path, "it lacks columns or digests")
    return list(zip(*(columns[title] for title in HEADER), strict=True))


def read_table_provenance(run_directory: Path) -> Provenance:
    """Return the training and validation images in `run_directory`'s table, none inherited."""
    cells = np.array(read_run_table(run_directory), object).reshape(-1, len(HEADER))
    *_, split_names, validation_flags, digests = cells.T
    images, is_validation = (
        ImageTable.from_columns(digests, digests=digests),
        validation_flags != "",
    )
    return Provenance.from_tables(
        images[(split_names == "train") & ~is_validation], images[is_validation]
    )
