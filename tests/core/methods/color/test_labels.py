"""Colour labels from attribute files, and their estimation from images."""

import shutil

import numpy as np
import pytest
from scipy.io import savemat

from greyreid.core import UserError
from greyreid.core.data.readers import read_data
from greyreid.core.data.synthetic.dataset import generate_dataset
from greyreid.core.methods.color.labels import add_color_labels, read_attributes


def load_outfits(data, attributes_path=None):
    """Return the (upper, lower) colours by training identity, and the source of those labels."""
    (train,), metadata = add_color_labels([read_data(data)], attributes_path)
    outfits = zip(train.upper_colors, train.lower_colors, strict=True)
    return dict(zip(train.identities, outfits, strict=True)), metadata["colors"]


def test_mat_file_ignores_length_flags_and_ambiguous_colors(synthetic_dataset, tmp_path):
    train = {"up": [2, 2], "down": [2, 1], "upred": [2, 1], "downblue": [2, 2], "downgray": [1, 2]}
    test = {"downgray": [2, 1], "downblue": [1, 1], "upred": [1, 2], "up": [1, 1], "down": [2, 2]}
    train["image_index"] = np.array(["0001", "0002"], object)
    test["image_index"] = np.array(["0009", "0010"], object)
    savemat(tmp_path / "a.mat", {"duke_attribute": {"train": train, "test": test}})
    assert read_attributes(tmp_path / "a.mat") == {
        "0001": ("red", "blue"),
        "0002": ("", ""),
        "0009": ("", "gray"),
        "0010": ("red", ""),
    }
    outfits, label_source = load_outfits(synthetic_dataset, tmp_path / "a.mat")
    assert label_source == "labelled"
    assert (outfits["0001"], outfits["0003"]) == (("red", "blue"), ("", ""))


def test_invalid_mat_file_is_rejected(tmp_path):
    (tmp_path / "a.mat").write_text("something else")
    with pytest.raises(UserError, match="not a Market-1501 or Duke attribute file"):
        read_attributes(tmp_path / "a.mat")


def test_csv_identities_match_without_leading_zeros(synthetic_dataset, tmp_path):
    (tmp_path / "a.csv").write_text("Identity;Upper colour\n1;Grey\n")
    outfits, _ = load_outfits(synthetic_dataset, tmp_path / "a.csv")
    assert outfits["0001"] == ("gray", "")


def test_csv_float_identities_match_and_coverage_is_logged(synthetic_dataset, tmp_path, caplog):
    caplog.set_level("INFO", "greyreid")
    (tmp_path / "a.csv").write_text("pid,upper_color,lower_color\n1.0,red,n/a\n2.0,blue,black\n")
    outfits, _ = load_outfits(synthetic_dataset, tmp_path / "a.csv")
    assert (outfits["0001"], outfits["0002"]) == (("red", ""), ("blue", "black"))
    assert "2 upper and 1 lower colours, for 8 identities" in caplog.text


def test_colors_are_estimated_if_there_are_no_labels(synthetic_dataset, tmp_path):
    expected, _ = load_outfits(synthetic_dataset)
    data = shutil.copytree(
        synthetic_dataset, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv")
    )
    actual, label_source = load_outfits(data)
    assert label_source == "estimated"
    assert np.mean([np.equal(actual[name], expected[name]) for name in expected]) >= 0.7


def test_synthetic_data_is_deterministic_and_has_identities_with_equal_colors(
    synthetic_dataset, tmp_path
):
    generate_dataset(tmp_path, identity_count=16)
    for path in synthetic_dataset.glob("query/*"):
        assert (tmp_path / "query" / path.name).read_bytes() == path.read_bytes()
    outfits = read_attributes(tmp_path / "colors.csv")
    assert outfits["0002"] == outfits["0003"]
    with pytest.raises(UserError, match="not empty"):
        generate_dataset(tmp_path)
