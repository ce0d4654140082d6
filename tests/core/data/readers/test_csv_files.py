"""CSV parsing: headers, cells and quoting are read as intended, or rejected by line."""

import os

import pytest

from greyreid.core import UserError
from greyreid.core.config.schema import DataConfig
from greyreid.core.data import table as image_table
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.cells import read_label
from greyreid.core.data.readers.csv_files import read_columns, write_table
from greyreid.core.data.run_table import write_run_table
from greyreid.core.data.splits import partition_data
from tests.core.data.readers.datasets import count_rows, read_rows, write_label_table
from tests.support import write_random_image


@pytest.mark.parametrize(
    "header",
    [
        "path,identity,camid",
        "filename,person_id,cam",
        "img_path,pid,camera_id",
        "Image Name,Person ID,Cam No.",
        "file,label,view",
        "paths,ids,cameras",
    ],
)
def test_column_aliases_are_recognised(tmp_path, header):
    assert count_rows(write_label_table(tmp_path, header)) == (20, 10, 2)


def test_higher_priority_alias_wins_and_a_tie_is_rejected(tmp_path):
    cells = ",{camera},{identity}"
    assert count_rows(write_label_table(tmp_path, "path,label,person_id", cells)) == (20, 10, 0)
    with pytest.raises(UserError, match="'pid' and 'person_id'"):
        read_data(write_label_table(tmp_path, "path,pid,person_id", cells))


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", "  "])
def test_headerless_list_has_a_path_and_at_most_one_label(tmp_path, delimiter):
    cells = delimiter + "{identity}"
    assert count_rows(write_label_table(tmp_path, "", cells)) == (20, 10, 0)
    with pytest.raises(UserError, match=r"line 1.*Add a header"):
        read_data(write_label_table(tmp_path, "", f"{cells}{delimiter}1"))


@pytest.mark.parametrize("is_closed_by_later_row", [False, True])
def test_multiline_cell_is_read_and_unclosed_quote_is_rejected(tmp_path, is_closed_by_later_row):
    path = write_label_table(tmp_path, "path,identity,camera,note", ",{identity},{camera},")
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:15], lines[15] + '"one,\ntwo, three"', *lines[16:]]))
    assert count_rows(path) == (20, 10, 2)
    lines[15] += '"blurred'
    if is_closed_by_later_row:
        lines[18] += '5 ft 9"'
    path.write_text("\n".join(lines))
    with pytest.raises(UserError, match="line 16: a quote is not closed"):
        read_data(path)


def test_integer_labels_saved_as_floats_are_normalised(tmp_path):
    path = write_label_table(tmp_path, "path,identity,camera", ",{identity}.0,{camera}.0")
    text = path.read_text().replace("2.jpg,10.0", "2.jpg,-1.0").replace("1.jpg,3.0", "1.jpg,3")
    path.write_text(text)
    assert count_rows(path) == (19, 10, 2)


@pytest.mark.parametrize(
    ("expected", "cells"),
    [
        ("-1", ["-1.0", "-1,00", "\N{MINUS SIGN}1", "(1)", "1-", "-1.000000e+00"]),
        ("1200", ["1200.0", "1,200", "1\xa0200", "1.200E+03", "\uff11200", "1200\0"]),
        ("1", ["1E+00"]),
        ("007", ["007", '="007"']),
        ("1.000", ["1.000"]),
        ("1.10", ["1.10"]),
    ],
)
def test_integer_label_is_equal_in_every_number_format(expected, cells):
    assert set(map(read_label, cells)) == {expected}


@pytest.mark.parametrize("cell", ["1.23457E+11", "#N/A"])
def test_label_corrupted_by_a_spreadsheet_is_rejected(tmp_path, cell):
    with pytest.raises(UserError, match="line 2: a spreadsheet has turned the identity"):
        read_data(write_label_table(tmp_path, "path,identity", f",{cell}"))


@pytest.mark.parametrize(
    ("name", "magic_bytes"), [("t.xlsx", b"PK\x03\x04"), ("t.xls", b"\xd0\xcf\x11\xe0")]
)
def test_workbook_is_rejected_with_its_file_type(tmp_path, name, magic_bytes):
    (tmp_path / name).write_bytes(magic_bytes + b"\xff" * 50)
    with pytest.raises(UserError, match="is a spreadsheet; pass a table saved as 'CSV UTF-8'"):
        read_data(tmp_path / name)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\n \n", "is empty"),
        (b"where,who\na.jpg,1", "a column named path; its first row has 'where', 'who'"),
        (b"path,identity\na.jpg,\nb.jpg,1", "line 2: no identity"),
        (b"path,identity\na.jpg,Smith, John", "line 2: more cells"),
        (b"path,identity,split\na.jpg,1,extra", "use train, query, gallery"),
        (b"path,is_query\na.jpg,no\nb.jpg,maybe\nc.jpg,x", "line 3: is_query is 'maybe'"),
        (b"path,identity,camera\na.jpg,1,1\nb.jpg,1,", "no camera for"),
        ("path,identity\na.jpg,Zoë".encode("cp1252"), "not UTF-8"),
        (b"path,identity\n" + b"a.jpg,1\n" * 20, "the limit"),
    ],
)
def test_malformed_table_is_rejected_with_its_cause(tmp_path, monkeypatch, contents, message):
    monkeypatch.setattr(image_table, "MAX_ROWS", 10)
    (tmp_path / "t.csv").write_bytes(contents)
    with pytest.raises(UserError, match=message):
        read_data(tmp_path / "t.csv")


def test_formulas_are_escaped_and_round_trip(tmp_path):
    names = ["=1+1", "'=quoted", "@me", "-x", "-1", 'a,"b"']
    write_table(tmp_path / "t.csv", ["identity"], [[name] for name in names])
    assert "\n'=1+1" in (tmp_path / "t.csv").read_text()
    assert read_columns(tmp_path / "t.csv", "identity", []).columns == {"identity": names}


def test_run_table_round_trips_any_file_name_and_label(tmp_path):
    names = ["back\\slash", "space ", " lead", os.fsdecode(b"odd\xff"), "1.0", "1", "=x", "a\nb"]
    for name in [*names, "'%41"]:
        for index in range(2):
            write_random_image(tmp_path / "data" / name / f"{index}{name} .jpg")
    write_run_table(tmp_path, partition_data(read_data(tmp_path / "data"), DataConfig()))
    expected, actual = read_rows(tmp_path / "data"), read_rows(tmp_path / "data.csv")
    assert len(actual) == 18
    assert dict(zip(actual.paths, actual.identities, strict=True)) == dict(
        zip(expected.paths, expected.identities, strict=True)
    )
