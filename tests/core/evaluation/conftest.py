from dataclasses import replace

import pytest

from greyreid.cluster import train
from greyreid.core import adapt
from greyreid.core.data.output_tables import write_rows
from greyreid.core.data.readers import read_data
from greyreid.core.data.synthetic.dataset import generate_dataset
from greyreid.core.data.table import ImageTable
from greyreid.core.retrieval import neighbours, rerank, similarity
from tests.support import TINY


@pytest.fixture(scope="module", autouse=True)
def skip_tracing(without_openvino):
    """These tests load many models for few images."""


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes small inputs span several blocks and tiles."""
    monkeypatch.setattr(similarity, "MAX_BLOCK_QUERIES", 7)
    monkeypatch.setattr(similarity, "CPU_TILE_COLUMNS", 13)
    monkeypatch.setattr(rerank, "JACCARD_CHUNK_SIZE", 3000)
    monkeypatch.setattr(neighbours, "TILE_SIZES", {"cpu": 17, "cuda": 17})


@pytest.fixture(scope="session")
def site_rows(tmp_path_factory):
    """60 synthetic identities at a new site, each with three tracks of two images."""
    generate_dataset(directory := tmp_path_factory.mktemp("site"), identity_count=60, seed=1)
    rows = ImageTable.concat_rows(read_data(directory, quiet=True).splits.values())
    rows = rows[rows.identities.argsort(kind="stable")]
    rows = rows[[path.endswith(("1_00.jpg", "2_00.jpg")) for path in rows.paths]]
    return replace(rows, tracks=rows.identities)


@pytest.fixture(scope="session")
def adapted_rows(site_rows):
    """The first 30 identities of `site_rows`."""
    return site_rows[site_rows.identities <= "0030"]


@pytest.fixture(scope="session")
def adapted_table(adapted_rows, tmp_path_factory):
    write_rows(table := tmp_path_factory.mktemp("table") / "labelled.csv", adapted_rows)
    return table


@pytest.fixture(scope="session")
def base_model(synthetic_dataset, tmp_path_factory):
    """A model with 48 feature dimensions, so that its projections are quick to fit."""
    run_directory = tmp_path_factory.mktemp("base")
    train("greyreid", synthetic_dataset, run_directory, [*TINY, "model.widths=[16,16,16]"])
    return run_directory


@pytest.fixture(scope="session")
def adapted_model(base_model, adapted_table, tmp_path_factory):
    """`base_model`, adapted to `adapted_table`."""
    adapt(base_model, adapted_table, directory := tmp_path_factory.mktemp("adapted") / "model")
    return directory


@pytest.fixture
def write_data(tmp_path):
    """A function that writes rows to a new table, and returns its path."""

    def write_table(rows, name="data.csv"):
        write_rows(tmp_path / name, rows)
        return tmp_path / name

    return write_table
