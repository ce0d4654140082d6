"""Reads and edits CSV tables of tracks."""

import csv
import os


def read_rows(table):
    with open(table, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def transform_table(table, output_path, transform):
    """Write `transform(index, row)` for each row of `table`, with absolute paths."""
    rows = [
        transform(index, row | {"path": os.path.normpath(table.parent / row["path"])})
        for index, row in enumerate(read_rows(table))
    ]
    with open(output_path, "w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return output_path
