"""Kills a gallery's writers at random moments, and runs concurrent writers with a reader.

python -m benchmarks.gallery_faults [GALLERY]

GALLERY, which is modified, is a store of generated rows. The default is a new one.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.stores import FINGERPRINT
from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.lookup import find_slots
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.transaction import begin_transaction
from greyreid.core.gallery.vectors import l2_normalize_rows, quantize_int8

BATCH_SIZE, EMBEDDING_DIM = 20, 512
IDENTITY = "faults"  # the identity of each row written here


def run_fault_test(
    directory: Path, kill_count: int, writer_count: int, batch_count: int
) -> dict[str, int]:
    """Return the counts of the run, or raise `AssertionError` at the first lost or wrong row."""
    store, log_file = (
        Store.open_or_create(directory, FINGERPRINT, EMBEDDING_DIM),
        directory / "acknowledged",
    )
    context, rng, check_count = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload([__name__])
    log_file.write_text("")
    for number in range(kill_count):
        ready = context.Event()
        writer = context.Process(target=_write_batches, args=(directory, f"k{number}", None, ready))
        writer.start()
        ready.wait()
        time.sleep(rng.uniform(0, 0.05))
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        _verify_store(store, log_file)
    processes = [
        context.Process(target=_write_batches, args=(directory, f"w{n}", batch_count))
        for n in range(writer_count)
    ]
    for writer in processes:
        writer.start()
    while any(writer.is_alive() for writer in processes):
        _verify_store(store, log_file)
        check_count += 1
    assert not any(writer.exitcode for writer in processes)
    summary = {
        "kills": kill_count,
        "writers": writer_count,
        "checks_beside_them": check_count,
        "rows": _verify_store(store, log_file),
    }
    log_file.unlink()
    return summary


def _generate_feature(path: str) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(path.encode())).standard_normal(
        EMBEDDING_DIM, np.float32
    )


def _write_batches(directory: Path, name: str, batch_count: int | None, ready: Any = None) -> None:
    """Write `batch_count` batches, or forever. Each reinserts half of the last, to reuse slots."""
    store, log_file = (
        Store.from_directory(directory),
        os.open(directory / "acknowledged", os.O_WRONLY | os.O_APPEND),
    )
    numbers: Iterator[int] = count() if batch_count is None else iter(range(batch_count))
    if ready:
        ready.set()
    for number in numbers:
        paths = [f"{name}/{number}/{i}" for i in range(BATCH_SIZE)]
        previous_paths = np.array([f"{name}/{number - 1}/{i}" for i in range(BATCH_SIZE // 2)])
        with begin_transaction(store) as transaction:
            previous_rows = store.get_rows(find_slots(store, "path", previous_paths))
            transaction.delete_rows(previous_rows.slots)
            paths += previous_rows.labels.paths.tolist()
            labels = ImageTable.from_columns(
                paths, identities=[IDENTITY] * len(paths), tracks=[name] * len(paths)
            )
            rows = GalleryRows(labels, labels.digests, np.zeros(len(paths), bool), labels.sources)
            transaction.insert_rows(rows, np.stack(list(map(_generate_feature, paths))))
        os.write(log_file, f"{name}/{number}\n".encode())


def _verify_store(store: Store, log_file: Path) -> int:
    """Check the store against the acknowledged batches in `log_file`, and return its row count."""
    acknowledged = log_file.read_text().split()
    with store.begin_read():
        rows = store.get_rows(find_slots(store, "identity", [IDENTITY]))
        stored, track_features = store.get_vectors("images"), store.get_vectors("tracks").features
        assert stored.codes is not None
        features, codes = stored.features[rows.slots], stored.codes[rows.slots]
        assert store.get_used_mask("images").sum() == store.database.fetch_value(
            "SELECT count(*) FROM images"
        )
        query = "SELECT track, slot FROM tracks WHERE identity = ?"
        tracks = {
            t.decode(): track_features[s].copy()
            for t, s in store.database.execute(query, [IDENTITY.encode()])
        }
    paths = rows.labels.paths
    batch_names = {path.rpartition("/")[0] for path in paths}
    assert batch_names >= set(acknowledged), "an acknowledged batch is lost"
    assert len(paths) == len(set(paths)) == BATCH_SIZE * len(batch_names), "a batch is incomplete"
    expected = np.array(list(map(_generate_feature, paths)), np.float32).reshape(-1, EMBEDDING_DIM)
    assert (features == expected).all() and (codes == quantize_int8(expected)[0]).all()
    assert tracks.keys() == set(rows.labels.tracks)
    for name, mean in tracks.items():
        total = l2_normalize_rows(expected[rows.labels.tracks == name]).sum(0, keepdims=True)
        assert np.allclose(mean, l2_normalize_rows(total), atol=1e-5), "a track is out of date"
    return len(paths)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(run_fault_test(Path(*sys.argv[1:2] or [temporary]), 100, 8, 25)))
