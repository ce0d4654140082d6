"""Search results equal those of a NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.stores import generate_embeddings
from greyreid.core import (
    Embeddings,
    Track,
    UserError,
    open_gallery,
    remove_from_gallery,
    search,
)
from greyreid.core.gallery import knn
from greyreid.core.gallery.vectors import l2_normalize_rows
from tests.core.gallery.galleries import (
    EMBEDDINGS,
    START_TIME,
    LookupModel,
    replace_labels,
    write_store,
)

EMBEDDING_DIM = EMBEDDINGS.features.shape[1]


def search_with_numpy(embeddings, query, by, mask):
    """Return the (similarity, path of the best image) of the ten best results."""
    labels, normalized = embeddings.labels, l2_normalize_rows(embeddings.features)
    tracks = np.where((labels.tracks != "") & (by != "image"), labels.tracks, labels.paths)
    best = {}
    for track in set(tracks[mask]):
        is_member = tracks == track
        similarity = l2_normalize_rows(normalized[is_member].sum(0, keepdims=True))[0] @ query
        row = np.where(is_member & mask, normalized @ query, -2).argmax()
        key = (by == "identity" and labels.identities[row]) or track
        best[key] = max(best.get(key, (-2,)), (similarity, labels.paths[row]))
    return sorted(best.values(), reverse=True)[:10]


@pytest.mark.parametrize("storage", ["store", "memory"])
@pytest.mark.parametrize("by", ["image", "track", "identity"])
def test_search_equals_numpy_reference(tmp_path, monkeypatch, storage, by):
    monkeypatch.setattr(knn, "MIN_VALUES_FOR_INT8", 0)
    monkeypatch.setattr(knn, "TILE_VALUES", 100 * EMBEDDING_DIM)
    rows, labels = np.arange(len(EMBEDDINGS)), EMBEDDINGS.labels
    names = np.where(rows < 48, "-1", np.where(rows > 1007, "", labels.identities))
    embeddings = replace_labels(
        EMBEDDINGS, identities=names, tracks=np.where(rows % 90 < 6, "", labels.tracks)
    )
    embeddings = replace(
        embeddings, features=embeddings.features * (1 + rows[:, None] % 5).astype(np.float32)
    )
    gallery = open_gallery(
        write_store(tmp_path / "g", embeddings) if storage == "store" else embeddings
    )
    model = LookupModel(
        EMBEDDINGS.features[::100] + generate_embeddings(7, 12, EMBEDDING_DIM).features
    )
    for options, mask in [
        ({}, True),
        ({"camera": ["cam1", "cam2"]}, np.isin(labels.cameras, ["cam1", "cam2"])),
        (
            {"not_camera": "cam0", "since": START_TIME + 303},
            (labels.cameras != "cam0") & (rows >= 303),
        ),
        (
            {"since": START_TIME + 500, "until": "2027-01-15T08:08:40"},
            (rows >= 500) & (rows <= 520),
        ),
    ]:
        for queries in (["0", "5"], list(map(str, range(12)))):
            results = search(model, queries, gallery, by=by, **options)
            for query, matches in zip(model.embed(queries[:3]), results, strict=False):
                similarities, paths = zip(
                    *search_with_numpy(embeddings, query, by, mask & (rows >= 48)), strict=True
                )
                assert [m.path for m in matches] == list(paths)
                assert [m.similarity for m in matches] == pytest.approx(similarities, abs=1e-5)


def test_int8_pruning_is_exact_among_near_duplicates(tmp_path, monkeypatch):
    monkeypatch.setattr(knn, "MIN_VALUES_FOR_INT8", 0)
    near_duplicates = replace(
        EMBEDDINGS, features=EMBEDDINGS.features[:1] + 0.02 * EMBEDDINGS.features
    )
    model = LookupModel(EMBEDDINGS.features[-4:])
    results = search(model, list("0123"), write_store(tmp_path / "g", near_duplicates), by="image")
    expected = np.sort(model.table @ l2_normalize_rows(near_duplicates.features).T)[:, :-11:-1]
    np.testing.assert_allclose(
        [[m.similarity for m in matches] for matches in results], expected, atol=1e-6
    )


def test_list_and_stored_track_are_each_one_query():
    model = LookupModel(EMBEDDINGS.features)
    (self_match, *others), track_matches = search(
        model, [list("012345"), Track("cam0", "0")], EMBEDDINGS, top=4
    )
    assert (self_match.track, self_match.images, self_match.similarity) == (
        "0",
        6,
        pytest.approx(1),
    )
    assert [m.row for m in track_matches[:3]] == [m.row for m in others]
    with pytest.raises(UserError, match="no track 1 of camera cam0"):
        search(model, Track("cam0", "1"), EMBEDDINGS)


def test_search_detects_embeddings_modified_in_place():
    features, model = np.eye(4, dtype=np.float32), LookupModel(np.eye(4, dtype=np.float32))
    embeddings = Embeddings.of(features, tracks=[1, 1, 2, 2], identities=list("aabb"))
    assert search(model, "0", embeddings)[0][0].identity == "a"
    features[:] = features[::-1]
    assert search(model, "0", embeddings)[0][0].identity == "b"
    embeddings.labels.identities[2:] = "c"
    assert search(model, "0", embeddings)[0][0].identity == "c"
    assert open_gallery(embeddings) is open_gallery(embeddings)


def test_reused_track_name_starts_a_new_track(tmp_path):
    paths = ["mon/c/7/a", "mon/c/7/b", "tue/c/7/a", "x/1", "y/2", "z/3", "z/4"]
    times = ["", "", "", "0", "6000", "20000", "3000"]  # the last joins the two before it
    embeddings = Embeddings.of(
        np.eye(7), paths=paths, cameras=["c"] * 7, tracks=[7] * 7, times=times
    )
    for gallery in (embeddings, write_store(tmp_path / "g", embeddings, batch_size=1)):
        (matches,) = search(LookupModel(np.ones((1, 7), np.float32)), "0", gallery)
        assert [m.images for m in matches] == [3, 2, 1, 1]


def test_invalid_time_bounds_and_cameras_are_rejected(tmp_path):
    embeddings = Embeddings.of(np.eye(2), times=["12.5", "80"])
    with pytest.raises(UserError, match="elapsed seconds, not dates"):
        remove_from_gallery(write_store(tmp_path / "g", embeddings), before="2027-01-01")
    with pytest.raises(UserError, match="cannot be read"):
        remove_from_gallery(tmp_path / "g", before="yesterday")
    for options, message in [
        ({"since": 90}, "are Unix time"),
        ({"since": "yesterday"}, "cannot be read"),
        ({"since": "2027-02-01", "until": "2027-01-01"}, "is after"),
        ({"camera": "Cam1"}, "it has cam0, cam1"),
    ]:
        with pytest.raises(UserError, match=message):
            search(LookupModel(EMBEDDINGS.features), "0", EMBEDDINGS, **options)
    assert search(LookupModel(EMBEDDINGS.features), "0", EMBEDDINGS, until="2027-01-15")[0]
