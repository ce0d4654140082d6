"""A stored model is verified when it is loaded."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from greyreid.core import UserError, load_model
from tests.support import make_train_arguments


@pytest.mark.parametrize("field", ["weights", "flip_average", "network", "size", "provenance"])
def test_modified_model_is_reported_as_corrupt(trained_run, tmp_path, field):
    directory = shutil.copytree(trained_run / "model", tmp_path / "copy")
    config_path, weights_path = directory / "config.json", directory / "model.safetensors"
    config = json.loads(config_path.read_text())
    match field:
        case "weights":
            save_file({name: w * 2 for name, w in load_file(weights_path).items()}, weights_path)
        case "flip_average":
            config["spec"]["flip_average"] = False
        case "provenance":
            config["provenance"]["learnt"] = ""
        case _:
            del config[field]
    config_path.write_text(json.dumps(config))
    with pytest.raises(UserError, match="is corrupt"):
        load_model(directory)


def test_incompatible_model_init_names_the_differing_setting(
    synthetic_dataset, trained_run, tmp_path, cli
):
    arguments = make_train_arguments(
        synthetic_dataset, tmp_path, f"model.init={trained_run}", "model.widths=[8,8,8]"
    )
    assert "model.widths=[512, 256, 512], not [8, 8, 8]" in cli(*arguments, code=2)
