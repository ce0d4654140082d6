"""`Gallery` adds and searches features and images in memory, in every type of storage."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from greyreid.core import (
    Embeddings,
    Track,
    UserError,
    build_gallery,
    list_gallery,
    load_model,
    open_gallery,
    remove_from_gallery,
    search,
)
from greyreid.core.gallery.gallery import Gallery
from greyreid.core.report.search_page import write_search_page
from tests.core.gallery.galleries import (
    MODEL,
    both_gallery_types,
    read_files,
    write_format_1,
    write_tracks,
)
from tests.support import write_random_image

FINGERPRINT, EMBEDDING_DIM = "thumbnail", 24
FEATURES = np.random.default_rng(0).standard_normal((60, EMBEDDING_DIM), np.float32)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["memory", "store", "npz"])
def live_gallery(request):
    """A gallery with one junk row, since an `.npz` file cannot be empty."""
    gallery = Gallery.from_model(MODEL, "store" if request.param == "store" else None)
    gallery.add_features(np.ones(EMBEDDING_DIM), FINGERPRINT, identities=-1)
    if request.param != "npz":
        return gallery
    gallery.save("gallery.npz")
    return open_gallery("gallery.npz")


def normalize_rows(features):
    return features / np.linalg.norm(features, axis=-1, keepdims=True)


def create_gallery(path):
    """Return the open gallery at `path`, with two rows that have files."""
    write_tracks("monday/cam1/7", "monday/cam2/8", image_count=1)
    build_gallery(MODEL, "monday", path)
    return open_gallery(path)


def test_feature_search_equals_numpy_after_additions_and_removals(live_gallery):
    tracks = np.arange(60) // 5
    labels = {"identities": tracks // 3, "cameras": tracks % 2, "tracks": tracks}
    rows = np.concatenate(
        [
            live_gallery.add_features(
                FEATURES[chunk], FINGERPRINT, **{name: c[chunk] for name, c in labels.items()}
            )
            for chunk in np.split(np.arange(60), [7, 33])  # tracks span several transactions
        ]
    )
    assert rows.tolist() == list(range(1, 61))
    queries = np.random.default_rng(1).standard_normal((3, EMBEDDING_DIM))
    for row_count in (60, 52):
        assert live_gallery.remove_rows(rows[row_count:]) == 60 - row_count
        assert len(live_gallery) == row_count + 1
        features = normalize_rows(FEATURES[:row_count])
        means = np.add.reduceat(features, np.arange(0, row_count, 5))
        for query in queries:
            image_scores = features @ normalize_rows(query)
            track_scores = normalize_rows(means) @ normalize_rows(query)
            identity_scores = np.maximum.reduceat(track_scores, [0, 3, 6, 9])
            for options, scores, get_index in [
                ({"by": "image"}, image_scores, lambda match: match.row - 1),
                ({}, track_scores, lambda match: int(match.track)),
                ({"camera": 1}, track_scores[1::2], lambda match: int(match.track) // 2),
                ({"by": "identity"}, identity_scores, lambda match: int(match.identity)),
            ]:
                (matches,) = live_gallery.search_features(query, FINGERPRINT, top=4, **options)
                expected = np.argsort(-scores)[:4]
                assert list(map(get_index, matches)) == expected.tolist()
                assert [m.similarity for m in matches] == pytest.approx(scores[expected], abs=1e-5)
                assert {match.path for match in matches} == {None}
    live_gallery.save("copy.npz")
    np.testing.assert_equal(Embeddings.load("copy.npz").features[1:], FEATURES[:52])


def test_arrays_bytes_and_pillow_images_are_added_and_matched(live_gallery):
    paths = [write_random_image(f"{n}.png") for n in range(4)]
    images = [paths[0].read_bytes(), np.array(Image.open(paths[1])), Image.open(paths[2]), paths[3]]
    time = datetime(2027, 1, 5, 12, tzinfo=UTC)
    rows = live_gallery.add_images(MODEL, images, identities=list("abcd"), times=time)
    results = search(MODEL, images, live_gallery, top=1, since="2027-01-05")
    assert [(match.row, match.identity) for (match,) in results] == list(
        zip(rows, "abcd", strict=True)
    )
    assert [match.path for (match,) in results] == [None, None, None, str(paths[3].absolute())]
    assert [match.similarity for (match,) in results] == pytest.approx([1] * 4)
    # Each has the digest of its file, at least for the pixels, so `eval` detects copies.
    live_gallery.save("copy.npz")
    for path in paths:
        build_gallery(MODEL, path, "files", append=True)
    actual, expected = (
        Embeddings.load("copy.npz").labels.digests[1:],
        Embeddings.load("files").labels.digests,
    )
    assert [digest[21:] for digest in actual] == [digest[21:] for digest in expected]
    assert actual[0] == expected[0]


def test_adding_an_observation_again_updates_its_row(live_gallery):
    def add_track(**labels):
        return live_gallery.add_features(FEATURES[[0, 1, 0]], FINGERPRINT, tracks=7, **labels)

    rows = add_track(cameras="door").tolist()
    assert rows == [1, 2, 1]
    for labels in ({"identities": "Ana"}, {}):
        assert add_track(cameras="door", **labels).tolist() == rows
        (match,) = live_gallery.search_features(FEATURES[0], FINGERPRINT)[0]
        assert (match.identity, match.images) == ("Ana", 2)
    assert add_track(cameras="yard").tolist() == [3, 4, 3]
    assert live_gallery.add_features(FEATURES[:0], FINGERPRINT).tolist() == []
    assert live_gallery.search_features(FEATURES[:0], FINGERPRINT) == []


def test_invalid_input_is_rejected_and_adds_nothing(live_gallery):
    live_gallery.add_features(FEATURES[0], FINGERPRINT, times=12.5)
    for features, fingerprint, message in [
        (FEATURES[:2], "other", "another model"),
        (FEATURES[:2], "", "fingerprint=''"),
        (FEATURES[:2, :5], FINGERPRINT, "dimension is 24, but these features have 5"),
        (FEATURES[:2] * [[1], [0]], FINGERPRINT, "zero, NaN or infinite"),
        (FEATURES[None], FINGERPRINT, "numeric array"),
        ([[1], [1, 2]], FINGERPRINT, "numeric array"),
    ]:
        for method in (live_gallery.add_features, live_gallery.search_features):
            with pytest.raises(UserError, match=message):
                method(features, fingerprint)
    for labels, message in [
        ({"identities": ["a"]}, "identities has 1 values"),
        ({"identity": "a"}, "unknown label"),
        ({"tracks": 1.5}, "strings or integers"),
        ({"times": "yesterday"}, "yesterday"),
        ({"times": "2027-01-05"}, "cannot be compared"),
        ({"source": ""}, "source=''"),
    ]:
        with pytest.raises(UserError, match=message):
            live_gallery.add_features(FEATURES[1:3], FINGERPRINT, **labels)
    for image, message in [
        (b"no image", r"images\[1\]"),
        (np.zeros((4, 4, 3)), "uint8"),
        (7, "int"),
    ]:
        with pytest.raises(UserError, match=message):
            live_gallery.add_images(MODEL, [write_random_image("a.jpg"), image])
    with pytest.raises(UserError, match="no row 2"):
        live_gallery.remove_rows([1, 2])
    assert len(live_gallery) == 2


def test_gallery_of_another_or_unknown_model_is_rejected():
    Gallery.from_fingerprint("other", EMBEDDING_DIM, "store")
    with pytest.raises(UserError, match="another model"):
        Gallery.from_model(MODEL, "store")
    with pytest.raises(UserError, match="another model"):
        open_gallery("store").add_images(MODEL, write_random_image("a.jpg"))
    with pytest.raises(UserError, match="embedding_dim=0"):
        Gallery.from_fingerprint("other", 0)
    with pytest.raises(UserError, match="open_gallery"):
        Gallery.from_model(MODEL, "gallery.npz")
    (embeddings := Embeddings.of(FEATURES)).save("unknown.npz")
    with pytest.raises(UserError, match="which model"):
        open_gallery("unknown.npz").add_features(FEATURES, FINGERPRINT)
    with pytest.raises(UserError, match="read-only"):
        open_gallery(embeddings).add_features(FEATURES, FINGERPRINT)
    assert not pickle.loads(pickle.dumps(embeddings)).search_cache


@both_gallery_types
def test_rows_with_no_file_survive_append_and_removal_of_missing_files(gallery):
    opened, path = create_gallery(gallery), write_random_image("monday/cam1/7/new.jpg")
    opened.add_images(MODEL, path.read_bytes(), identities="Ana")
    opened.add_features(FEATURES[:2], FINGERPRINT, identities="Ben")
    with pytest.raises(UserError, match="--append"):
        build_gallery(MODEL, "monday", gallery)
    summary = build_gallery(MODEL, "monday", gallery, append=True)
    assert (summary.embedded, summary.total) == (0, 6)  # the file gets a second row
    path.unlink()
    assert list_gallery(gallery)["missing"] == remove_from_gallery(gallery, missing=True) == 1
    for copy in ("copy", "copy.npz"):
        build_gallery(MODEL, write_random_image("other.jpg"), copy)
        for _ in range(2):
            assert build_gallery(MODEL, gallery, copy, append=True).total == 6
        labels = Embeddings.load(copy).labels
        assert labels.identities[labels.paths == ""].tolist() == ["Ana", "Ben", "Ben"]


@both_gallery_types
def test_rows_with_no_file_are_erased_from_disk(gallery, tmp_path):
    opened = create_gallery(gallery)
    opened.add_features(FEATURES[:2], FINGERPRINT, identities="Ana", tracks=1)
    opened.add_features(FEATURES[2:4], FINGERPRINT, source="upload")
    (row,) = opened.add_features(FEATURES[4], FINGERPRINT)
    assert opened.remove_rows(row) == 1
    assert remove_from_gallery(opened, identity="Ana", delete_crops=True) == 2
    assert remove_from_gallery(opened, source="upload") == 2
    content = b"".join(read_files(tmp_path).values())
    assert not any(feature.tobytes() in content for feature in FEATURES[:5])
    assert len(opened) == len(Embeddings.load(gallery)) == 2
    assert opened.add_features(FEATURES[1:3], FINGERPRINT).tolist() == [-1, 2]


def test_gallery_in_memory_copies_its_input_and_can_be_emptied():
    gallery, features = Gallery.from_model(MODEL), FEATURES[:3].copy()
    assert gallery.search_features(features[0], FINGERPRINT) == [[]]
    gallery.add_features(features, FINGERPRINT, identities="Ana")
    features[:] = 1
    assert gallery.search_features(FEATURES[2], FINGERPRINT)[0][0].similarity == pytest.approx(1)
    assert remove_from_gallery(gallery, identity="Ana") == 3
    with pytest.raises(UserError, match="is empty"):
        gallery.save("gallery.npz")
    assert gallery.add_features(FEATURES[5], FINGERPRINT).tolist() == [0]


@both_gallery_types
def test_features_are_added_to_format_1(gallery):
    write_format_1(gallery, ["a.jpg"], times=["1799150400000"])
    open_gallery(gallery).add_features(FEATURES[0], FINGERPRINT, times="2027-01-07T00:00Z")
    assert remove_from_gallery(gallery, before="2027-01-06T00:00Z") == 1
    np.testing.assert_equal(Embeddings.load(gallery).features, FEATURES[:1])


def test_threads_add_and_search_concurrently(live_gallery):
    def add_and_search(feature):
        (row,) = live_gallery.add_features(feature, FINGERPRINT)
        return row, live_gallery.search_features(feature, FINGERPRINT)[0][0].row

    with ThreadPoolExecutor(4) as pool:
        added_rows, matched_rows = zip(*pool.map(add_and_search, FEATURES[:12]), strict=True)
    assert added_rows == matched_rows and len(live_gallery) == 13


def test_command_and_page_show_rows_with_no_file(trained_run, cli):
    model, content = load_model(trained_run), write_random_image("a.jpg").read_bytes()
    gallery = Gallery.from_model(model, "store")
    gallery.add_images(
        model, [content, write_random_image("b.jpg").read_bytes()], cameras="door", tracks=[1, 2]
    )
    output = cli(
        "search", trained_run, "--track", "door", 1, "--gallery", "store", "--html", "a.html"
    )
    assert "row 1" in output and "row 1" in Path("a.html").read_text()
    queries = [content, Track("door", "1")]
    results = search(model, queries, gallery)
    assert results[0][0].similarity == pytest.approx(1, abs=1e-3)
    write_search_page(queries, results, gallery, {"gallery": "store"}, "b.html")
    page = Path("b.html").read_text()
    assert "<h2>query 1</h2>" in page and page.count('class="missing"') == 5


def test_adding_and_removing_features_imports_no_pytorch():
    script = """
import sys
from greyreid.core import list_gallery, remove_from_gallery
from greyreid.core.gallery.gallery import Gallery

gallery = Gallery.from_fingerprint("model", 2, "store")
gallery.add_features([[1, 0], [0, 1]], "model", identities=["Ana", "Ben"])
remove_from_gallery(gallery, identity="Ana")
assert list_gallery(gallery)["images"] == 1
assert not {"torch", "openvino", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
