"""Times a large store: exact search against FAISS and LanceDB, append, removal and the CLI."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.stores import generate_embeddings
from benchmarks.timing import (
    GREYREID,
    Result,
    Workload,
    build_result,
    compare_implementations,
    measure_seconds,
    summarize_samples,
)
from greyreid.core import build_gallery, load_model, open_gallery, remove_from_gallery, search
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.provenance import Provenance
from greyreid.core.gallery.serialization import insert_embeddings
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.transaction import begin_transaction
from greyreid.core.gallery.vectors import l2_normalize_rows
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.models.storage import save_model

EMBEDDING_DIM = 512
INSERT_BATCH_SIZE = 50_000
APPEND_SIZE = 100
ROUND_COUNT = 5


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    for row_count in [1000] if quick else [100_000, 1_000_000]:
        with tempfile.TemporaryDirectory() as directory:
            yield from _run_cases(Path(directory), row_count, next(data_directory.glob("query/*")))


def _run_cases(directory: Path, row_count: int, image: Path) -> Iterator[Result]:
    config = load_recipe("distill", {"model.widths": [EMBEDDING_DIM]})
    network = StreamNetwork(config.model, config.data.size)
    save_model(directory / "model", network, network.state_dict(), Provenance())
    model: Any = load_model(directory / "model")
    store = Store.open_or_create(gallery := directory / "gallery", model.fingerprint, EMBEDDING_DIM)
    for first_row in range(0, row_count, INSERT_BATCH_SIZE):
        batch_size = min(INSERT_BATCH_SIZE, row_count - first_row)
        embeddings = generate_embeddings(first_row, batch_size, EMBEDDING_DIM)
        with begin_transaction(store) as transaction:
            insert_embeddings(transaction, embeddings)
    with store.begin_read():
        features = store.get_vectors("images").features
    # Half of the queries have a match in the gallery, and half are impostors.
    queries = generate_embeddings(row_count, 2000, EMBEDDING_DIM).features[::100]
    queries[::2] = l2_normalize_rows(queries[::2] + 2 * features[:: row_count // 10][:10])
    # Exclude embedding from the timings: the image named 7 gets the feature of query 7.
    model.embed = lambda images, quiet=False: queries[[int(Path(i).stem) % 20 for i in images]]

    def cycle_queries(search_query: Any) -> Workload:
        return map(search_query, cycle(range(len(queries)))).__next__

    def make_search(**options: Any) -> Workload:
        search_query: Any = partial(search, model, gallery=open_gallery(gallery), **options)
        return cycle_queries(lambda index: [match.row for match in search_query([str(index)])[0]])

    baselines = {
        n: cycle_queries(lambda i, f=f: f(queries[i]))
        for n, f in _build_baselines(features, directory).items()
    }
    candidates = {GREYREID: make_search(by="image")} | baselines
    yield compare_implementations(
        f"top ten of {row_count:,} images", candidates, lambda a, b: len({*a} & {*b}) >= 9, 20
    )
    del baselines, candidates
    for name, options in {
        "by track": {},
        "by identity": {"by": "identity"},
        "by track, in one camera": {"camera": "cam1"},
    }.items():
        yield compare_implementations(
            f"the same {name}", {GREYREID: make_search(**options)}, None, 20
        )

    day_directories = [_write_crops(directory / f"day{n}", n) for n in range(60)]
    append_next_day = map(
        partial(build_gallery, model, out=gallery, append=True), day_directories
    ).__next__
    yield compare_implementations(
        f"appending {APPEND_SIZE} images to {row_count:,}",
        {GREYREID: append_next_day},
        None,
        ROUND_COUNT,
    )
    removal_seconds = measure_seconds(partial(remove_from_gallery, gallery, identity="person-1"))
    yield build_result(
        f"removing an identity from {row_count:,}", {GREYREID: summarize_samples([removal_seconds])}
    )

    def make_command(*arguments: Any) -> Workload:
        command_line = [sys.executable, "-m", "greyreid.launch", *map(str, arguments)]
        return partial(subprocess.run, command_line, check=True, capture_output=True)

    search_arguments = "search", directory / "model", image, "--gallery", gallery
    commands = {
        GREYREID: make_command(*search_arguments, "--by", "image"),
        f"{GREYREID} by track": make_command(*search_arguments),
        f"{GREYREID} compare": make_command("compare", directory / "model", image, image),
    }
    round_count = 3 if row_count > INSERT_BATCH_SIZE else 0
    yield compare_implementations(
        f"the command, at {row_count:,} images", commands, None, round_count
    )


def _build_baselines(features: np.ndarray, directory: Path) -> dict[str, Any]:
    """Return a function per installed library, which scans all rows in fp16 for the top ten."""
    baselines: dict[str, Any] = {}
    if find_spec("faiss"):
        import faiss

        quantizer_type = faiss.ScalarQuantizer.QT_fp16
        index = faiss.IndexScalarQuantizer(
            EMBEDDING_DIM, quantizer_type, faiss.METRIC_INNER_PRODUCT
        )
        index.add(features)
        baselines["FAISS"] = lambda query: index.search(query[None], 10)[1][0].tolist()
    if find_spec("lancedb"):
        import lancedb
        import pyarrow as pa

        vectors = pa.FixedSizeListArray.from_arrays(
            features.astype(np.float16).ravel(), EMBEDDING_DIM
        )
        columns = pa.table({"vector": vectors, "row": np.arange(len(features))})
        table = lancedb.connect(directory / "lance").create_table("rows", columns)
        baselines["LanceDB"] = lambda query: (
            table.search(query).distance_type("dot").limit(10).to_arrow()["row"].to_pylist()
        )
    return baselines


def _write_crops(directory: Path, seed: int) -> Path:
    """Write two tracks of random images to `directory`, and return it."""
    rng = np.random.default_rng(seed)
    for n in range(APPEND_SIZE):
        path = directory / "cam1" / str(n % 2) / f"{n}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(128, 64, 3), dtype=np.uint8)).save(path)
    return directory
