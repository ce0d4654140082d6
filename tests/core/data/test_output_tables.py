"""Output tables keep the user's columns, and survive a crash."""

import csv
import errno
import os
from dataclasses import replace

import numpy as np
import pytest

from greyreid.core import UserError
from greyreid.core.config.schema import DataConfig
from greyreid.core.data.output_tables import write_relabelled_rows, write_rows
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.tables import SPLIT_COLUMNS
from greyreid.core.data.run_table import read_run_table, write_run_table
from greyreid.core.data.splits import partition_data
from greyreid.core.data.table import ImageTable
from tests.support import write_random_image


def read_cells(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def relabel_table(directory, text, row_indices=slice(None)):
    (directory / "in.csv").write_text(text)
    source = read_data(directory / "in.csv", ignored_columns=["identity", *SPLIT_COLUMNS])
    rows = source.train[row_indices]
    rows = replace(rows, identities=np.full(len(rows), "new", object))
    write_relabelled_rows(directory / "out.csv", rows, source)
    return read_cells(directory / "out.csv")


def test_extra_columns_keep_their_titles_and_values(tmp_path):
    cells = relabel_table(
        tmp_path,
        "path,camera,track,person,size,note,note,=1+1,,empty\n"
        'a.jpg,door,1,Ana,"1,200",first,second,x,7,\n'
        'b.jpg,door,1,Ana,-1.50,"two\nlines",C:\\x,=A1,1.0E+11,\n',
    )
    assert cells == [
        [
            *("path", "identity", "camera", "track", "person", "size", "note", "note"),
            *("'=1+1", "", "empty"),
        ],
        ["a.jpg", "new", "door", "1", "Ana", "1,200", "first", "second", "x", "7", ""],
        ["b.jpg", "new", "door", "1", "Ana", "-1.50", "two\nlines", "C:\\x", "'=A1", "1.0E+11", ""],
    ]
    assert list(read_data(tmp_path / "out.csv").train.identities) == ["new", "new"]


def test_extra_columns_follow_reordered_rows_and_never_shadow_standard_columns(tmp_path):
    text = "file;Identity;split;set\na.jpg;1;x;A\n./b.jpg;2;y;B\n\nc.jpg;3;z;C\na.jpg;4;w;D\n"
    assert relabel_table(tmp_path, text, np.array([2, 0, 3])) == [
        ["path", "identity", "source_Identity", "source_split", "source_set"],
        ["c.jpg", "new", "3", "z", "C"],
        ["a.jpg", "new", "1", "x", "A"],
        ["a.jpg", "new", "4", "w", "D"],
    ]
    assert not read_data(tmp_path / "out.csv").is_presplit


def test_headerless_list_keeps_its_labels(tmp_path):
    expected = [["path", "identity", "source_identity"], ["a.jpg", "new", "7"]]
    assert relabel_table(tmp_path, "a.jpg 7\n") == expected


@pytest.mark.parametrize("is_first_write", [True, False])
@pytest.mark.parametrize("completed_rename_count", [0, 1, 2])
def test_write_resumes_after_failure_at_any_rename(
    tmp_path, monkeypatch, is_first_write, completed_rename_count
):
    table = tmp_path / "t.csv"
    if not is_first_write:
        write_rows(table, ImageTable.from_columns([f"{tmp_path}/old.jpg"]))
    rename, renames_left = os.replace, iter(range(completed_rename_count))

    def rename_until_full(source, target):
        if next(renames_left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename_until_full)
        with pytest.raises(UserError, match="No space left"):
            for name in ("first.jpg", "second.jpg"):
                write_rows(table, ImageTable.from_columns([f"{tmp_path}/{name}"]))
    write_rows(table, ImageTable.from_columns([f"{tmp_path}/new.jpg"]))
    assert read_cells(table) == [["path"], ["new.jpg"]]
    table.write_text("path\nedited.jpg\n")
    with pytest.raises(UserError, match="not an unedited table"):
        write_rows(table, ImageTable.from_columns([f"{tmp_path}/new.jpg"]))


def test_labelled_by_survives_tables_spreadsheets_and_runs(tmp_path):
    paths = [str(write_random_image(tmp_path / f"{index}.jpg")) for index in range(4)]
    table = tmp_path / "t.csv"
    write_rows(
        table, ImageTable.from_columns(paths, identities=list("aabb"), labelled_by=["model"] * 4)
    )
    assert read_data(table).train.is_model_labelled.all()

    edited = table.read_text().replace("model", "Maria", 1).replace("model", "", 1)
    edited = edited.replace("model", " MODEL", 1).replace("labelled_by", "Labeled By")
    table.write_text(edited.replace(",", ";"), "utf-8-sig")
    data, expected = read_data(table), [False, False, True, True]
    assert data.train.is_model_labelled.tolist() == expected

    write_run_table(tmp_path, partition_data(data, DataConfig(test_fraction=0, val_fraction=0)))
    assert read_data(tmp_path / "data.csv").train.is_model_labelled.tolist() == expected
    assert {len(row) for row in read_run_table(tmp_path)} == {9}  # the digested columns


def test_seconds_that_resemble_serial_dates_read_back(tmp_path):
    times = ["46392", "46393.5"]
    write_rows(
        tmp_path / "t.csv",
        ImageTable.from_columns([f"{tmp_path}/a.jpg", f"{tmp_path}/b.jpg"], times=times),
    )
    assert list(read_data(tmp_path / "t.csv").train.times) == times
