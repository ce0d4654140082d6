"""A store erases removed rows completely, reports corruption, and survives killed writers."""

import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from benchmarks import gallery_faults
from benchmarks.stores import generate_embeddings
from greyreid.core import (
    Embeddings,
    UserError,
    list_gallery,
    open_gallery,
    remove_from_gallery,
    search,
)
from greyreid.core.gallery.ambiguity import is_serial_name
from greyreid.core.gallery.serialization import insert_embeddings
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.tombstones import match_tombstones
from greyreid.core.gallery.transaction import begin_transaction
from greyreid.core.gallery.vectors import l2_normalize_rows
from tests.core.gallery.galleries import (
    EMBEDDINGS,
    START_TIME,
    LookupModel,
    replace_labels,
    write_store,
)
from tests.support import ROOT, write_random_image

EMBEDDING_DIM = EMBEDDINGS.features.shape[1]


@pytest.mark.parametrize("name", ["g", "g.npz"])
def test_removed_identity_leaves_no_bytes_on_disk(tmp_path, name):
    gallery, rows = tmp_path / name, np.arange(len(EMBEDDINGS))
    is_ana = (rows // 6 % 7 == 3) | (rows > 1190)
    names = np.where(is_ana, "Ana Müller", EMBEDDINGS.labels.identities)
    embeddings = replace_labels(
        EMBEDDINGS, identities=names, paths=names + "/" + EMBEDDINGS.labels.paths
    )
    traces = ["Ana Müller".encode(), "Ana Müller".encode("utf-32-le"), *embeddings.features[is_ana]]
    if name == "g":
        store = Store.from_directory(write_store(gallery, embeddings, batch_size=100))
        # An aborted transaction leaves the files as a killed writer would.
        with pytest.raises(KeyError), begin_transaction(store) as transaction:
            insert_embeddings(transaction, embeddings.select_rows(is_ana))
            raise KeyError
        with store.begin_read():
            images, tracks = store.get_vectors("images"), store.get_vectors("tracks")
            track_slots = store.database.fetch_slots("tracks", "identity = ?", traces[0])
            traces += [
                *images.codes[is_ana],
                *tracks.features[track_slots],
                *tracks.codes[track_slots],
            ]
    else:
        embeddings.save(gallery)

    def count_remaining_traces():
        content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
        return sum(bytes(trace) in content for trace in traces)

    assert count_remaining_traces() == len(traces) - 1
    assert remove_from_gallery(gallery, identity="Ana Müller") == is_ana.sum()
    assert not count_remaining_traces()
    np.testing.assert_equal(Embeddings.load(gallery).features, embeddings.features[~is_ana])
    with pytest.raises(UserError, match="nothing was removed"):
        remove_from_gallery(gallery, identity="Ana Müller")


def test_open_gallery_sees_removals_and_reuses_free_slots(tmp_path):
    gallery, model = (
        open_gallery(directory := write_store(tmp_path / "g")),
        LookupModel(EMBEDDINGS.features),
    )
    assert search(model, "4", gallery)[0][0].images == 6
    assert remove_from_gallery(directory, before=START_TIME + 3) == 3
    assert remove_from_gallery(directory, camera="cam1", track="1") == 6
    best, *others = search(model, "4", gallery, top=500)[0]
    assert (best.row, best.images, len(others)) == (4, 3, 198)
    assert best.similarity == pytest.approx(
        l2_normalize_rows(EMBEDDINGS.features[None, 3:6].sum(1))[0] @ model.table[4]
    )
    size = (directory / "images.features").stat().st_size
    write_store(directory, generate_embeddings(5000, 9, EMBEDDING_DIM))
    assert (directory / "images.features").stat().st_size == size
    assert remove_from_gallery(directory, before="2030-01-01") == 1200
    assert search(model, "4", gallery) == [[]] and list_gallery(directory)["images"] == 0


def test_missing_files_are_removed_unless_all_are_missing(tmp_path, cli):
    paths = [write_random_image(tmp_path / "crops" / f"{n}\udcff.jpg") for n in range(3)]
    embeddings = Embeddings.of(
        np.eye(3), paths=list(map(str, paths)), cameras=list("aab"), tracks=[1] * 3
    )
    gallery = write_store(tmp_path / "g", embeddings)
    paths[0].unlink()
    summary = cli("gallery", "list", gallery, "--json")
    expected = {"images": 3, "identities": 0, "tracks": 2, "cameras": 2, "missing": 1}
    assert {key: summary[key] for key in expected} == expected
    assert "Removed 1 images" in cli("gallery", "remove", gallery, "--missing")
    (tmp_path / "crops").rename(tmp_path / "unmounted")
    assert "every file" in cli("gallery", "remove", gallery, "--missing", code=2)
    assert "--camera" in cli("gallery", "remove", gallery, "--track", 1, code=2)
    assert "empty name" in cli("gallery", "remove", gallery, "--identity", "", code=2)
    assert "No such file" in cli("gallery", "remove", tmp_path / "a" / "g", "--missing", code=2)
    np.savez(foreign_file := tmp_path / "theirs.npz", features=np.eye(2), pids=[1, 2], notes=[3])
    assert "would lose" in cli("gallery", "remove", foreign_file, "--identity", 1, code=2)
    assert "no condition" in cli("gallery", "remove", gallery, code=2)
    assert "no times" in cli("gallery", "remove", gallery, "--before", 5, code=2)
    assert cli("gallery", "list", gallery).startswith("2 images")


def test_corrupt_or_newer_store_is_reported(tmp_path):
    gallery, model = write_store(tmp_path / "g"), LookupModel(EMBEDDINGS.features)
    (gallery / "tracks.codes").write_bytes(b"")
    with pytest.raises(UserError, match="too short"):
        search(model, "0", gallery)
    with closing(sqlite3.connect(gallery / "gallery.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="newer greyreid"):
        open_gallery(gallery)
    (gallery / "gallery.sqlite").write_bytes(b"no database" * 100)
    with pytest.raises(UserError, match="corrupt"):
        open_gallery(gallery)
    with pytest.raises(UserError, match="is not a gallery"):
        open_gallery(tmp_path)


def test_format_2_fixture_opens_with_all_metadata():
    gallery = ROOT / "tests" / "fixtures" / "format-2" / "store"
    embeddings = Embeddings.load(gallery)
    np.testing.assert_equal(embeddings.features, np.eye(2, 4))
    assert embeddings.labels.is_model_labelled.tolist() == [True, False]
    assert match_tombstones(np.array(["x" + "2" * 20]), embeddings.tombstones).all()
    assert list_gallery(gallery)["unfinished_sources"] == ["/b.csv"]
    assert remove_from_gallery(gallery, before="2027-01-06", dry_run=True) == 1
    assert remove_from_gallery(gallery, identity="p1", source="/a.csv", dry_run=True) == 1


def test_serial_names_are_distinguished_from_unique_names():
    serial = ["7", "0007", "p7", "Person 12", "person-00001", "person-00000001", "id_3", "B"]
    unique = ["Ana", "Ana B", "person-abcdefab-00001", "20270105-3", "48213377", "-1", ""]
    assert [name for name in [*serial, *unique] if is_serial_name(name)] == serial


def test_killed_and_concurrent_writers_lose_no_rows(tmp_path):
    summary = gallery_faults.run_fault_test(tmp_path, kill_count=10, writer_count=8, batch_count=3)
    assert summary["rows"] >= 8 * 3 * 20


def test_only_the_storage_modules_contain_sql():
    pattern = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE FROM|PRAGMA)\b|\.database\b|sqlite3")
    files = [*(ROOT / "core" / "gallery").glob("*.py"), ROOT / "core" / "report" / "search_page.py"]
    modules = {file.stem for file in files if pattern.search(file.read_text())}
    assert modules == {"database", "store", "lookup", "transaction"}
