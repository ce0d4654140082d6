"""Unfinished sources, labellers and counts of `embed --append`."""

import shutil
from pathlib import Path

import pytest

from greyreid.core import (
    Embeddings,
    UserError,
    build_gallery,
    evaluate,
    list_gallery,
    remove_from_gallery,
    search,
)
from greyreid.core.gallery import ingest, working_copy
from greyreid.core.gallery.ingest import EmbedSummary
from tests.core.gallery.galleries import (
    MODEL,
    ThumbnailModel,
    both_gallery_types,
    write_format_1,
    write_table,
    write_tracks,
)
from tests.support import write_random_identities, write_random_image

pytestmark = both_gallery_types


@pytest.fixture(autouse=True)
def save_every_two_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ingest, "EMBED_BATCH_SIZES", {"cpu": 2})
    monkeypatch.setattr(working_copy, "MIN_SAVE_INTERVAL_SECONDS", 0)


def interrupt_embed(source, gallery):
    with pytest.raises(SystemExit):
        build_gallery(ThumbnailModel(max_batches=1), source, gallery, append=True)


def list_unfinished(gallery):
    return [Path(path).name for path in list_gallery(gallery)["unfinished_sources"]]


def test_unrelated_append_leaves_the_gallery_unfinished(cli, gallery):
    for day in ("monday", "tuesday", "wednesday"):
        write_random_identities(Path(day), 2, 3)
    interrupt_embed("monday", gallery)
    interrupt_embed("tuesday", gallery)
    for source in ("wednesday", "monday/p0"):
        build_gallery(MODEL, source, gallery, append=True)
    assert list_unfinished(gallery) == ["monday", "tuesday"]
    assert "monday is still running" in cli("gallery", "list", gallery)
    build_gallery(MODEL, "tuesday", gallery, append=True)
    with pytest.raises(UserError, match="unfinished"):
        evaluate(gallery, gallery)
    Path("monday/p1/2.jpg").unlink()
    assert build_gallery(MODEL, "monday", gallery, append=True) == EmbedSummary(2, 17)
    assert evaluate(gallery, gallery)["identities"] == 2


def test_marker_is_matched_by_content_not_by_path(gallery):
    interrupt_embed(write_table("t.csv", "identity", [(f"a{n}.jpg", n) for n in "xyz"]), gallery)
    shutil.move("t.csv", "moved.csv")
    build_gallery(MODEL, write_table("t.csv", "identity", [("b.jpg", "b")]), gallery, append=True)
    assert list_unfinished(gallery) == ["t.csv"]
    build_gallery(MODEL, write_random_image("c.jpg"), "joined")
    build_gallery(MODEL, gallery, "joined", append=True)
    assert list_unfinished("joined") == ["t.csv"]
    build_gallery(MODEL, "moved.csv", gallery, append=True)
    build_gallery(MODEL, gallery, "joined", append=True)
    assert list_unfinished(gallery) == list_unfinished("joined") == []


def test_removing_an_unfinished_source_clears_its_marker(gallery):
    build_gallery(MODEL, write_random_image("a.jpg"), gallery)
    interrupt_embed(write_random_identities(Path("monday"), 2, 3), gallery)
    shutil.rmtree("monday")
    assert remove_from_gallery(gallery, source="monday") == 2
    assert list_unfinished(gallery) == []


def test_format_1_flag_stays_until_its_images_are_embedded_again(gallery):
    write_format_1(gallery, write_tracks("monday")[:2], is_unfinished=True)
    build_gallery(MODEL, write_random_image("a.jpg"), gallery, append=True)
    assert Embeddings.load(gallery).unfinished
    assert build_gallery(MODEL, "monday", gallery, append=True) == EmbedSummary(1, 4)
    assert not Embeddings.load(gallery).unfinished


def test_model_labels_stay_marked_until_confirmed(gallery):
    paths = write_tracks("crops/a", "crops/b", image_count=2)

    def append_table(*labellers):
        rows = [(p, p.parent.name, by) for p, by in zip(paths, labellers, strict=True)]
        build_gallery(MODEL, write_table("t.csv", "identity,labelled_by", rows), gallery, True)
        return Embeddings.load(gallery).labels.is_model_labelled.tolist()

    assert append_table("model", "model", "model", "Ana") == [True, True, True, False]
    build_gallery(MODEL, paths[0], gallery, append=True)  # with no identity
    for copy in ("copy", "copy.npz"):
        build_gallery(MODEL, gallery, copy)
        assert Embeddings.load(copy).labels.is_model_labelled.sum() == 3
    assert append_table("", "Ana", "model", "") == [False, False, True, False]


def test_replaced_rows_are_counted(trained_run, cli, gallery):
    paths = write_tracks("today/cam1/7", "today/cam2/8")
    assert "Replaced" not in cli("embed", trained_run, "today", "--out", gallery)
    for seed, path in enumerate(paths[:2]):
        write_random_image(path, seed)
    output = cli("embed", trained_run, "today", "--out", gallery, "--append")
    assert "Replaced 2 images" in output and "holds 6" in output
    (result,) = cli("search", trained_run, "--track-row", 4, "--gallery", gallery, "--json")
    assert [match["track"] for match in result["matches"]] == ["7"]


def test_directory_with_one_camera_keeps_the_camera_label(gallery):
    paths = write_tracks("wednesday/cam1/3", "wednesday/cam1/4")
    build_gallery(MODEL, "wednesday", gallery)
    (matches,) = search(MODEL, paths[0], gallery, camera="cam1")
    assert [(match.camera, match.track) for match in matches] == [("cam1", "3"), ("cam1", "4")]
