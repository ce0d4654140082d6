"""The `recolor` command, and the table of fakes that it writes."""

import shutil

import numpy as np

from greyreid.core.data.readers import read_data
from greyreid.core.methods.color.recolor import translate_files
from greyreid.core.methods.color.translator import Translator
from greyreid.core.models.storage import StoredModel


def test_output_is_a_dataset_and_a_rerun_resumes(
    synthetic_dataset, translator_run, recolored_dataset, tmp_path, cli
):
    assert cli("data", "check", recolored_dataset, "--json")["train"]["images"] == 8 * 3 * 2
    directory = shutil.copytree(recolored_dataset, tmp_path / "fakes")
    first_image, *_, last_image = sorted(directory.glob("images/*/*.jpg"))
    modification_time = first_image.stat().st_mtime_ns
    deleted_paths = [last_image, directory / "fakes.csv"]
    for path in deleted_paths:
        path.unlink()
    command = [
        "recolor",
        translator_run,
        "--data",
        synthetic_dataset,
        "--out",
        directory,
        "--images",
        2,
    ]
    cli(*command, "--colors", 3)
    assert first_image.stat().st_mtime_ns == modification_time
    for path in deleted_paths:
        assert path.read_bytes() == (recolored_dataset / path.relative_to(directory)).read_bytes()
    assert "different data, colors" in cli(*command, "--colors", 2, code=2)


def test_fakes_inherit_labelled_by(
    synthetic_dataset, translator_run, recolored_dataset, tmp_path, cli
):
    train, labellers = (
        read_data(synthetic_dataset).train,
        {"0001": "model", "0002": "Ana", "0003": ""},
    )
    lines = [
        f"{path},{identity},train,{labellers[identity]}"
        for path, identity in zip(train.paths, train.identities, strict=True)
        if identity in labellers
    ]
    (tmp_path / "table.csv").write_text("\n".join(["path,identity,split,labelled_by", *lines]))
    arguments = ["--data", tmp_path / "table.csv", "--out", tmp_path / "fakes", "--images", 1]
    cli("recolor", translator_run, *arguments, "--colors", 2)
    table = read_data(tmp_path / "fakes").train
    assert set(zip(table.identities, table.labelled_by, strict=True)) == set(labellers.items())
    assert list(table.identities[table.is_model_labelled]) == ["0001", "0001"]
    assert "labelled_by" not in (recolored_dataset / "fakes.csv").read_text()


def test_strength_scales_the_color_shift(synthetic_dataset, translator_run):
    network, paths = (
        StoredModel.from_directory(translator_run).load_network(Translator),
        [str(min(synthetic_dataset.glob("query/*")))],
    )
    original, full_shift, partial_shift = (
        translate_files(network, paths, np.array([targets]), strength).astype(float)
        for targets, strength in [([-1, -1], 1), ([0, 1], 1), ([0, 1], 0.4)]
    )
    assert abs(full_shift - original).max() > 20
    np.testing.assert_allclose(partial_shift - original, 0.4 * (full_shift - original), atol=1)


def test_invalid_or_changed_options_are_rejected(synthetic_dataset, translator_run, tmp_path, cli):
    command = [
        "recolor",
        translator_run,
        "--data",
        synthetic_dataset,
        "--out",
        tmp_path / "fakes",
        "--images",
        1,
    ]
    assert "above 0" in cli(*command, "--strength", 0, code=2)
    cli(*command, "--strength", 0.4)
    assert "different strength" in cli(*command, code=2)
    message = cli(*command, "--strength", 0.4, "--keep-lightness", code=2)
    assert "different keep_lightness" in message
