"""`link` writes the input's rows with one model-labelled identity per track."""

import re
import shutil
from itertools import product

import pytest

from greyreid.cluster import train
from greyreid.core import build_gallery, link, load_model, remove_from_gallery
from greyreid.core.data.readers import read_data
from tests.core.sites.tables import read_rows, transform_table
from tests.support import TINY, read_metric, write_random_image

pytestmark = pytest.mark.usefixtures("without_openvino")

HEADER = "path,camera,track,time"


def test_link_preserves_rows_and_extra_columns(adapted_model, tracks_csv, tmp_path, cli):
    def add_columns(index, row):
        extra = {"left": f"-{index}.50", "note": "=1+1", "time": f"{index}.0"}
        return (
            row | extra | {"camera": f"<b>{row['camera']}", "split": ["train", "query"][index % 2]}
        )

    source = transform_table(tracks_csv, tmp_path / "in.csv", add_columns)
    table, page = tmp_path / "out.csv", tmp_path / "review.html"
    options = ["--out", table, "--html", page, "--json", "--precision", 0.5]
    summary = cli("link", adapted_model, "--data", source, *options)
    rows = read_rows(table)
    for column in ("camera", "track", "time", "left"):
        assert [row[column] for row in rows] == [row[column] for row in read_rows(source)]
    assert re.fullmatch("person-[0-9a-f]{12}-00001", rows[0]["identity"])
    assert rows[0]["note"] == "'=1+1"
    assert len({(row["camera"], row["track"], row["identity"]) for row in rows}) == 24
    assert len({row["identity"] for row in rows}) == summary["people"] < summary["tracks"] == 24
    html = page.read_text()
    assert html.count("<img") == 24 and "&lt;b&gt;1" in html and "<b>1" not in html
    scores = [float(part[:5]) for part in html.split("weakest link ")[1:]]
    assert scores == sorted(scores) and scores[0] >= round(summary["threshold"], 3)


def test_identical_tracks_that_overlap_in_time_are_not_linked(small_model, tmp_path):
    lines = [HEADER]
    for track, start in {"a": "09:00:00", "b": "09:00:02", "c": "10:00:00"}.items():
        for name, time in [("first", start), ("last", start[:-2] + "30")]:
            path = write_random_image(tmp_path / track / f"{name}.png", 0)
            lines.append(f"{path},door,{track},2026-05-04T{time}")
    (tmp_path / "in.csv").write_text("\n".join(lines))
    link(small_model, tmp_path / "in.csv", tmp_path / "out.csv", threshold=0.5)
    a, b, c = read_data(tmp_path / "out.csv").train.identities[::2]
    assert a != b and c in (a, b)


def test_track_name_under_several_identities_is_not_merged(
    small_model, write_track_images, tmp_path
):
    names = [f"p{identity}/track{track}" for identity, track in product(range(3), (1, 2))]
    crops = write_track_images(tmp_path / "crops", names)
    assert link(small_model, crops, tmp_path / "out.csv", threshold=1)["tracks"] == 6


@pytest.mark.parametrize(
    ("path_format", "time_format"),
    [("day{day}/{track}/{n}.png", ""), ("{day}-{track}-{n}.png", "{day}000{n}")],
)
def test_track_name_reused_on_another_day_is_a_new_track(
    small_model, tmp_path, path_format, time_format
):
    lines = [HEADER]
    for day, track, n in product((1, 9), ("7", "7 (2)"), range(2)):
        path, time = (text.format(day=day, track=track, n=n) for text in (path_format, time_format))
        lines.append(f"{write_random_image(tmp_path / path)},door,{track},{time}")
    (table := tmp_path / "in.csv").write_text("\n".join(lines))
    assert link(small_model, table, tmp_path / "out.csv", threshold=1)["tracks"] == 4
    rows = read_rows(tmp_path / "out.csv")
    assert [row["track"] for row in rows] == [row["track"] for row in read_rows(table)]
    assert [row["identity"][-1] for row in rows] == list("11223344")


@pytest.mark.slow
def test_link_table_is_valid_training_data(adapted_model, tracks_csv, tmp_path):
    link(adapted_model, tracks_csv, table := tmp_path / "out.csv")
    overrides = [f"model.init={adapted_model}", "data.val_fraction=0", "data.test_fraction=0"]
    train("finetune", table, tmp_path / "run", [*TINY[2:], *overrides])
    assert read_metric(tmp_path / "run") == [1, 2, 3, 4]


def test_invalid_input_is_rejected_without_changing_files(
    small_model, tracks_csv, write_track_images, tmp_path, cli
):
    def get_error(command, data, output_path, *options):
        return cli(command, small_model, "--data", data, "--out", output_path, *options, code=2)

    (user_file := tmp_path / "user.csv").write_text("unrelated")
    table_text, out = tracks_csv.read_text(), tmp_path / "out"
    assert "exists" in get_error("link", tracks_csv, user_file)
    assert "exists" in get_error("link", tracks_csv, out, "--html", user_file)
    assert "must be different paths" in get_error("link", tracks_csv, tracks_csv)
    assert "-1 to 1" in get_error("link", tracks_csv, out, "--threshold", "nan")
    assert "between 0 and 1" in get_error("link", tracks_csv, out, "--precision", "90")
    assert "not both" in get_error(
        "link", tracks_csv, out, "--precision", "0.9", "--threshold", "0.5"
    )
    assert "not empty" in get_error("adapt", tracks_csv, small_model)
    crops = write_track_images(tmp_path / "crops", ["cam1/track0"])
    assert "only one track" in get_error("adapt", crops, out)
    write_random_image(crops / "cam1" / "track7" / "corrupt.jpg").write_text("not an image")
    for command in ("adapt", "link"):
        assert "corrupt.jpg" in get_error(command, crops, out)
    assert (user_file.read_text(), tracks_csv.read_text()) == ("unrelated", table_text)
    assert not out.exists()


def test_link_scores_the_tracks_of_adapt_out_of_sample(
    adapted_model, tracks_csv, synthetic_dataset, tmp_path
):
    def get_threshold(model, data):
        return link(model, data, tmp_path / "out.csv", precision=0.5)["threshold"]

    # Disabling the stored projection changes only the result for tracks that `adapt` did not see.
    disabled = load_model(adapted_model)
    disabled.network.projection.gains.fill_(1)
    unseen = shutil.copytree(synthetic_dataset / "query", tmp_path / "unseen")
    assert get_threshold(disabled, tracks_csv) == get_threshold(adapted_model, tracks_csv)
    assert get_threshold(disabled, unseen) != get_threshold(adapted_model, unseen)


def test_link_table_is_model_labelled_until_confirmed(
    trained_run, synthetic_dataset, tmp_path, cli
):
    source = shutil.copytree(synthetic_dataset / "bounding_box_test", tmp_path / "unseen")
    link(trained_run, source, table := tmp_path / "out.csv", precision=0.5)
    assert {row["labelled_by"] for row in read_rows(table) if row["identity"] != "-1"} == {"model"}
    assert "f1" not in link(trained_run, table, tmp_path / "relinked.csv", precision=0.5)
    for command in ("eval", "calibrate"):
        assert "labelled_by" in cli(command, trained_run, "--data", table, code=2)
    confirmed = tmp_path / "confirmed.csv"
    transform_table(table, confirmed, lambda index, row: row | {"labelled_by": "Ana"})
    assert cli("eval", trained_run, "--data", confirmed, "--json")["mAP"] > 0


def test_junk_rows_get_no_identity(small_model, tracks_csv, tmp_path):
    def mark_junk(index, row):
        return row | {"identity": "-1" if index < 5 else "", "note": str(index)}

    source = transform_table(tracks_csv, tmp_path / "in.csv", mark_junk)
    summary = link(small_model, source, tmp_path / "out.csv", threshold=0.5)
    rows = read_rows(tmp_path / "out.csv")
    assert [row["identity"] == "-1" for row in rows] == [True] * 5 + [False] * summary["images"]
    assert [row["note"] for row in rows] == list(map(str, range(len(rows))))


def test_identities_of_separate_runs_never_collide(small_model, write_track_images, tmp_path):
    model, names = load_model(small_model), {}
    for day, threshold in [("monday", 1), ("tuesday", 1), ("monday", -1), ("monday", 1)]:
        crops = write_track_images(tmp_path / day, [f"cam1/track{i}" for i in range(3)])
        link(model, crops, table := tmp_path / f"{day}.csv", threshold)
        identities = {row["identity"] for row in read_rows(table)}
        assert names.setdefault((day, threshold), identities) == identities
        build_gallery(model, table, tmp_path / "gallery", append=True)
    assert len(set().union(*names.values())) == 3 + 3 + 1
    assert remove_from_gallery(tmp_path / "gallery", identity=min(names["monday", 1])) == 4


def test_single_identity_is_rejected_without_a_threshold(
    trained_run, synthetic_dataset, tmp_path, cli
):
    paths = sorted(synthetic_dataset.glob("bounding_box_train/*"))[:4]
    rows = [f"{path},door,{index // 2},{10 * index}" for index, path in enumerate(paths)]
    (table := tmp_path / "in.csv").write_text("\n".join([HEADER, *rows]))
    arguments = "link", trained_run, "--data", table, "--out", tmp_path / "out.csv"
    assert "may all have one identity" in cli(*arguments, code=2)
    assert not (tmp_path / "out.csv").exists()
    assert cli(*arguments, "--threshold", 0.3, "--json")["people"] == 1


def test_precision_option_takes_a_target_and_a_dtype(adapted_model, tracks_csv, tmp_path, cli):
    arguments = "link", adapted_model, "--data", tracks_csv, "--out", tmp_path / "out.csv", "--json"
    strict = cli(*arguments, "--precision", "0.9999", "--precision", "fp32")
    loose = cli(*arguments, "--precision", "fp32", "--precision", "0.3")
    assert strict["linked_tracks"] == 0 < loose["linked_tracks"]
    assert loose["estimated_precision"] >= 0.3
