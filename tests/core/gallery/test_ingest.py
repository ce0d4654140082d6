"""`build_gallery` loses no row, and retains no stale one."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from greyreid.core import Embeddings, UserError, build_gallery, evaluate
from greyreid.core.data import hashes
from greyreid.core.data.table import ImageTable
from greyreid.core.gallery import ingest, working_copy
from greyreid.core.gallery.ingest import EmbedSummary
from tests.core.gallery.galleries import MODEL, ThumbnailModel, write_table
from tests.support import write_random_identities, write_random_image

APPEND_SCRIPT = """
import sys
import numpy as np
from greyreid.core import open_gallery

gallery = open_gallery(sys.argv[1])
for feature in np.eye(6, gallery.embedding_dim):
    gallery.add_features(feature, gallery.fingerprint)
"""


@pytest.fixture(params=["g.npz", "store"])
def output(request, tmp_path):
    return tmp_path / request.param


def read_verified_rows(gallery):
    """Return each row's short path and identity, after checking its feature against its file."""
    embeddings = Embeddings.load(gallery)
    paths, identities = embeddings.labels.paths, embeddings.labels.identities
    np.testing.assert_equal(embeddings.features, MODEL.embed(paths))
    short_paths = ["/".join(path.split("/")[-2:]) for path in paths]
    return sorted(zip(short_paths, identities, strict=True))


def test_threads_and_a_process_append_to_one_file_through_a_symlink(tmp_path):
    file, link = tmp_path / "g.npz", tmp_path / "elsewhere" / "link.npz"
    link.parent.mkdir()
    link.symlink_to(file)
    directories = [write_random_identities(tmp_path / str(n), 2, 3) for n in range(4)]
    build_gallery(MODEL, directories[0], file)

    def append_directory(directory, path):
        build_gallery(MODEL, directory, path, append=True)

    command = [sys.executable, "-c", APPEND_SCRIPT, link]
    with subprocess.Popen(command) as process, ThreadPoolExecutor(4) as pool:
        while process.poll() is None:
            list(pool.map(append_directory, directories, [file, link] * 2))
    assert process.returncode == 0 and link.is_symlink()
    embeddings = Embeddings.load(file)
    has_file = embeddings.labels.paths != ""
    assert has_file.sum() == 24
    expected = MODEL.embed(embeddings.labels.paths[has_file])
    np.testing.assert_equal(embeddings.features[has_file], expected)
    np.testing.assert_equal(embeddings.features[~has_file], np.eye(6, expected.shape[1]))


def test_file_keeps_row_positions_and_appends_in_source_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ingest, "EMBED_BATCH_SIZES", {"cpu": 1})
    build_gallery(
        MODEL, write_table("1.csv", "identity", [(f"{n}.jpg", n) for n in "abcd"]), "g.npz"
    )
    table = write_table("2.csv", "identity", [(f"{n}.jpg", n) for n in "efdbg"])
    write_random_image("b.jpg", seed=1)
    shutil.copy("c.jpg", "f.jpg")
    assert build_gallery(MODEL, table, "g.npz", append=True) == EmbedSummary(3, 7, replaced=1)
    assert "".join(Embeddings.load("g.npz").labels.identities) == "abcdefg"
    assert len(read_verified_rows("g.npz")) == 7


def test_corrupt_deleted_and_modified_files_are_skipped(tmp_path, output, monkeypatch):
    data, embed = write_random_identities(tmp_path / "data", 3, 2), ThumbnailModel.embed
    (data / "p0" / "0.jpg").write_text("not an image")

    def modify_files_and_embed(self, *arguments, **options):
        (data / "p1" / "0.jpg").unlink(missing_ok=True)
        write_random_image(data / "p2" / "0.jpg", seed=1)
        return embed(self, *arguments, **options)

    monkeypatch.setattr(ThumbnailModel, "embed", modify_files_and_embed)
    with pytest.raises(
        UserError, match=r"(?s)holds 3 images.*p0/0\.jpg.*p1/0\.jpg.*p2/0\.jpg changed"
    ):
        build_gallery(MODEL, data, output)
    assert read_verified_rows(output) == [(f"p{n}/1.jpg", f"p{n}") for n in range(3)]


def test_interrupted_gallery_resumes_and_cannot_be_evaluated(tmp_path, output, monkeypatch):
    data = write_random_identities(tmp_path / "data", 5, 2)
    monkeypatch.setattr(ingest, "EMBED_BATCH_SIZES", {"cpu": 4})
    monkeypatch.setattr(working_copy, "MIN_SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(SystemExit):
        build_gallery(ThumbnailModel(max_batches=1), data, output)
    with pytest.raises(UserError, match="unfinished"):
        evaluate(output, output)
    assert build_gallery(MODEL, data, output) == EmbedSummary(embedded=6, total=10)
    assert evaluate(output, output)["queries"] == len(read_verified_rows(output)) == 10


def test_new_content_at_a_stored_path_inherits_no_labels(tmp_path, output):
    data = write_random_identities(tmp_path / "data", 2, 1)
    build_gallery(MODEL, data, output)
    build_gallery(MODEL, data / "p0" / "0.jpg", output, append=True)
    build_gallery(MODEL, write_random_image(data / "p1" / "0.jpg", seed=1), output, append=True)
    assert read_verified_rows(output) == [("p0/0.jpg", "p0"), ("p1/0.jpg", "")]


@pytest.mark.parametrize("append", [False, True])
def test_moved_files_update_their_rows(tmp_path, output, append):
    data = write_random_identities(tmp_path / "data", 2, 2)
    build_gallery(MODEL, data, output)
    moved = data.rename(tmp_path / "moved")
    (moved / "p0" / "1.jpg").rename(moved / "p1" / "2.jpg")  # a corrected label
    assert build_gallery(MODEL, moved, output, append) == EmbedSummary(embedded=0, total=4)
    assert [identity for _, identity in read_verified_rows(output)] == ["p0", "p1", "p1", "p1"]


def test_swapped_files_keep_their_labels_and_a_copy_is_a_new_row(tmp_path, output):
    first, second = (
        write_random_image(tmp_path / "d" / "a.jpg"),
        write_random_image(tmp_path / "d" / "b.jpg"),
    )
    (tmp_path / "t.csv").write_text("path,identity\nd/a.jpg,Ana\nd/b.jpg,Ben")
    build_gallery(MODEL, tmp_path / "t.csv", output)
    temporary = first.rename(tmp_path / "spare")
    second.rename(first)
    temporary.rename(second)
    shutil.copy(first, first.with_name("c.jpg"))
    assert build_gallery(MODEL, first.parent, output, append=True).embedded == 0
    assert read_verified_rows(output) == [("d/a.jpg", "Ben"), ("d/b.jpg", "Ana"), ("d/c.jpg", "")]


def test_store_reads_only_the_files_that_have_changed(tmp_path, monkeypatch):
    data, output, read_paths = (
        write_random_identities(tmp_path / "data", 2, 2),
        tmp_path / "store",
        [],
    )
    build_gallery(MODEL, data, output)
    status = (changed := data / "p0" / "0.jpg").stat()
    changed.write_bytes((data / "p1" / "0.jpg").read_bytes().ljust(status.st_size, b"\0"))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    read_bytes = hashes.read_bytes
    monkeypatch.setattr(
        hashes, "read_bytes", lambda path, limit: read_paths.append(path) or read_bytes(path, limit)
    )
    assert build_gallery(MODEL, data, output).total == len(read_verified_rows(output)) == 4
    assert read_paths == [str(changed)]


def test_galleries_convert_and_join_without_their_images(tmp_path):
    for day in ("monday", "tuesday"):
        build_gallery(MODEL, write_random_identities(tmp_path / day, 2, 2), tmp_path / f"{day}.npz")
        shutil.rmtree(tmp_path / day)
    first, second = (Embeddings.load(tmp_path / f"{day}.npz") for day in ("monday", "tuesday"))
    store = tmp_path / "store"
    for _ in range(2):
        assert build_gallery(MODEL, tmp_path / "monday.npz", store) == EmbedSummary(0, 4)
    with pytest.raises(UserError, match="--append"):
        build_gallery(MODEL, tmp_path / "tuesday.npz", store)
    build_gallery(MODEL, tmp_path / "tuesday.npz", store, append=True)
    build_gallery(MODEL, store, tmp_path / "both.npz")
    merged = Embeddings.load(tmp_path / "both.npz")
    np.testing.assert_equal(merged.features, np.r_[first.features, second.features])
    np.testing.assert_equal(
        merged.labels.columns, ImageTable.concat_rows([first.labels, second.labels]).columns
    )
    assert merged.fingerprint == MODEL.fingerprint


def test_store_is_not_created_in_a_non_empty_directory(tmp_path):
    data = write_random_identities(tmp_path / "data", 2, 1)
    with pytest.raises(UserError, match="not empty"):
        build_gallery(MODEL, data, data)
    build_gallery(MODEL, data, data / "gallery")
    assert build_gallery(MODEL, data, data / "gallery") == EmbedSummary(0, 2)
