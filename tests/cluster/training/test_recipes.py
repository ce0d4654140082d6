"""Every built-in recipe and every point of the papers' grids trains."""

import numpy as np
import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.space import SweepSpace
from greyreid.cluster.training.step import TrainStep
from greyreid.core import evaluate
from greyreid.core.config.loading import RECIPE_DIRECTORY, list_yaml_files, load_recipe
from greyreid.core.runtime import devices
from greyreid.launch.spaces import SPACE_DIRECTORY
from tests.support import (
    HAS_GPU,
    NO_TEST_SPLIT,
    TINY,
    TINY_COLOR,
    TINY_CTGAN,
    TINY_NARROW,
    TINY_STUDENT,
    load_weights,
    read_metric,
    use_default_execution,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_openvino")]

GRIDS = {
    name: SweepSpace.from_file(path)
    for name, path in list_yaml_files(SPACE_DIRECTORY).items()
    if "table" in name
}


@pytest.fixture(scope="module")
def narrow_run(synthetic_dataset, tmp_path_factory):
    """A trained model with few features: `distill` and `self-train` decompose their covariance."""
    run_directory = tmp_path_factory.mktemp("narrow")
    train("greyreid-small", synthetic_dataset, run_directory, [*TINY_NARROW, "train.steps=10"])
    return run_directory


@pytest.fixture
def settings(recipe, narrow_run, recolored_dataset):
    """Overrides that shrink `recipe`, and leave its `train.precision` and `train.compile` alone."""
    transformer = [*TINY, "data.early_size=[32,16]", "optimizer.lr=1e-3"]
    translator = [*TINY_CTGAN, f"ctgan.reid_model={narrow_run}"]
    overrides = {
        "color-sensitive": [*TINY_COLOR, f"data.fakes={recolored_dataset}"],
        "color-sensitive-cpu": [*TINY, f"data.fakes={recolored_dataset}"],
        "ctgan": translator,
        "ctgan-cpu": translator,
        "distill": [*TINY_STUDENT, f"distill.teacher={narrow_run}"],
        "finetune": [*TINY[2:], f"model.init={narrow_run}"],
        "greyreid-cpu": transformer,
        "greyreid-vit": transformer,
        "self-train": [*TINY[2:], f"model.init={narrow_run}", "self_train.rounds=1"],
    }.get(recipe, TINY)
    return use_default_execution(overrides)


# `test_distill.py` and the colour tests check that the other recipes learn.
@pytest.mark.parametrize(
    "recipe",
    [r for r in list_yaml_files(RECIPE_DIRECTORY) if not r.startswith(("ctgan", "distill"))],
)
def test_recipe_reduces_its_cross_entropy(synthetic_dataset, tmp_path, recipe, settings):
    step_count = 24 if recipe == "self-train" else 16  # its labels are noisy
    settings = [*settings, "batch.identities=8", f"train.steps={step_count}", NO_TEST_SPLIT]
    train(recipe, synthetic_dataset, tmp_path, settings)
    keys = [key for key in records.read_metrics(tmp_path)[0] if key.startswith("cross_entropy")]
    cross_entropy = sum(np.array(read_metric(tmp_path, key)) for key in keys)
    assert cross_entropy[-4:].mean() < 0.95 * cross_entropy[0]


@pytest.mark.parametrize("recipe", list_yaml_files(RECIPE_DIRECTORY))
def test_recipe_trains_at_its_default_precision(
    synthetic_dataset, tmp_path, monkeypatch, recipe, settings
):
    """A CPU without native bf16 emulates it here, since it would otherwise fall back to fp32."""
    dtypes, original_step = set(), TrainStep.run_phases

    def record_dtype(self, batch, step):
        dtypes.add(batch.views[0].dtype)
        return original_step(self, batch, step)

    monkeypatch.setattr(TrainStep, "run_phases", record_dtype)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "has_bf16", lambda device: True)
        train(recipe, synthetic_dataset, tmp_path, [*settings, "train.steps=2", NO_TEST_SPLIT])
    config = load_recipe(tmp_path / "config.yaml").train
    uses_bf16 = config.precision == "bf16" or (HAS_GPU and config.precision == "auto")
    assert config.compile == "auto"
    assert dtypes == {torch.bfloat16 if uses_bf16 else torch.float32}
    assert np.isfinite(read_metric(tmp_path, "loss")).all()


@pytest.mark.parametrize("recipe", ["greyreid-plus", "greyreid-vit", "color-sensitive"])
def test_returned_scores_equal_those_of_the_saved_model(
    synthetic_dataset, tmp_path, recipe, settings
):
    scores = train(recipe, synthetic_dataset, tmp_path, settings)
    assert scores == pytest.approx(evaluate(tmp_path, synthetic_dataset), abs=1e-3)


@pytest.mark.parametrize("name", GRIDS)
def test_grid_points_train_distinct_weights(synthetic_dataset, tmp_path, name):
    settings = [*TINY, "train.steps=1", "data.size=[32,16]", "data.decoder=pillow", NO_TEST_SPLIT]
    if name == "table-13":  # its grey probabilities differ only in a large batch
        settings.append("batch.instances=24")
    elif name == "table-11":  # its backbones are large, so build one of each
        settings += ["model.streams=[rgb]", "model.widths=[64]"]
    config, points = load_recipe("greyreid", settings), GRIDS[name].expand_grid()
    models = set()
    for index, variant in enumerate(points.values()):
        train(config, synthetic_dataset, run_directory := tmp_path / str(index), variant.settings)
        models.add((run_directory / "model" / "model.safetensors").read_bytes())
    assert len(models) == len(points)


def test_published_model_trains_at_its_published_size(synthetic_dataset, tmp_path):
    published = ["model.backbone=resnet50.tv_in1k", "data.size=[384,128]", "batch.identities=2"]
    train(
        "greyreid", synthetic_dataset, tmp_path, [*TINY, *published, "train.steps=1", NO_TEST_SPLIT]
    )
    assert load_weights(tmp_path)["heads.grey.parts.0.weight"].shape == (256, 2048)
    uniform_entropy = np.log(8)
    assert read_metric(tmp_path, "cross_entropy/global") == pytest.approx(
        [uniform_entropy], abs=0.1
    )


def test_finetune_starts_from_model_init(synthetic_dataset, trained_run, tmp_path, cli):
    settings = ["optimizer.lr=0", "optimizer.head_lr=0", f"model.init={trained_run}", NO_TEST_SPLIT]
    train("finetune", synthetic_dataset, tmp_path / "run", [*TINY[2:], *settings])
    finetuned = load_weights(tmp_path / "run")
    for name, initial in load_weights(trained_run).items():
        assert not name.endswith("weight") or torch.equal(finetuned[name], initial)
    message = cli(
        "train", "finetune", "--data", synthetic_dataset, "--out", tmp_path / "other", code=2
    )
    assert "model.init" in message
