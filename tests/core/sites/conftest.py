import pytest

from greyreid.cluster import train
from greyreid.core import adapt
from tests.support import TINY, write_random_image


@pytest.fixture(scope="session")
def small_model(synthetic_dataset, tmp_path_factory):
    """A model with 96 feature dimensions, since a projection's cost is cubic in that number."""
    run_directory = tmp_path_factory.mktemp("small")
    overrides = [*TINY, "train.steps=20", "model.widths=[32,32,32]"]
    train("greyreid-small", synthetic_dataset, run_directory, overrides)
    return run_directory


@pytest.fixture(scope="module")
def adapted_model(small_model, tracks_csv, without_openvino, tmp_path_factory):
    """`small_model`, adapted to the table of tracks."""
    adapt(small_model, tracks_csv, directory := tmp_path_factory.mktemp("adapted"))
    return directory


@pytest.fixture
def write_track_images():
    """A function that writes 4 random images to each of the subdirectories `names`."""

    def write_images(directory, names):
        for name in names:
            for index in range(4):
                write_random_image(directory / name / f"{index}.jpg")
        return directory

    return write_images
