"""Loading recipes and overrides."""

import pytest

from greyreid.core import UserError
from greyreid.core.config.loading import (
    RECIPE_DIRECTORY,
    format_overrides,
    format_recipe,
    list_yaml_files,
    load_recipe,
    parse_overrides,
)
from greyreid.core.methods.optimizers import get_lr_multiplier
from tests.support import ROOT

BRANCHES = ["rgb", "grey", "joint", "global"]


@pytest.mark.parametrize("name", list_yaml_files(RECIPE_DIRECTORY))
def test_printed_recipe_round_trips(cli, tmp_path, name):
    (tmp_path / "copy.yaml").write_text(cli("recipes", name))
    assert load_recipe(tmp_path / "copy.yaml") == load_recipe(name)
    assert name in cli("recipes")


def test_printed_finetune_recipe_takes_the_architecture_of_model_init(cli, tmp_path):
    (tmp_path / "copy.yaml").write_text(cli("recipes", "finetune"))
    overrides = {"model.init": ROOT / "tests/fixtures/format-1/streams"}
    assert load_recipe(tmp_path / "copy.yaml", overrides).model.backbone == "speck"


def test_overrides_are_converted_to_their_settings_types():
    overrides = ["tracking.experiment=007", "optimizer.lr=1e-3", "data.size=[64,32]"]
    config = load_recipe("greyreid", [*overrides, "model.last_stride=2"])
    assert config.tracking.experiment == "007"
    assert (config.optimizer.lr, config.data.size, config.model.last_stride) == (1e-3, (64, 32), 2)


def test_recipe_with_bom_and_crlf_loads(tmp_path):
    text = format_recipe(load_recipe("greyreid-cpu")).replace("\n", "\r\n")
    (tmp_path / "recipe.yaml").write_bytes(text.encode("utf-8-sig"))
    assert load_recipe(tmp_path / "recipe.yaml") == load_recipe("greyreid-cpu")


@pytest.mark.parametrize(
    ("override", "expected_margins"),
    [
        ("loss.margin=0.5", [0.5] * 4),
        ("loss.margin=[0.1,0.2,0.3,0.4]", [0.1, 0.2, 0.3, 0.4]),
        ("loss.margin.grey=0.1", [0.3, 0.1, 0.3, 0.3]),
    ],
)
def test_margin_is_scalar_or_per_branch(override, expected_margins):
    assert load_recipe("greyreid", [override]).loss.get_margins(BRANCHES) == expected_margins


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "did you mean train.steps"),
        ("lr=0.1", "did you mean optimizer.lr"),
        ("train.steps=0", "train.steps"),
        ("optimizer.lr=nan", "finite"),
        ("batch.identities=1000000", "limit"),
        ("data.size=[100000,64]", "2048"),
        ("model.streams=[]", "at least 1"),
        ("steps", "key=value"),
        ("method=pathlib:Path", "must name a subclass of `Method`"),
    ],
)
def test_invalid_override_is_reported(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("greyreid", [override])


@pytest.mark.parametrize(
    ("recipe", "decay_steps"),
    [("greyreid", [10_100, 20_200]), ("color-sensitive", [4000, 8000, 12_000])],
)
def test_learning_rate_decays_at_the_papers_steps(recipe, decay_steps):
    config = load_recipe(recipe)
    step_count = config.train.steps
    multipliers = [
        get_lr_multiplier(config.optimizer, step, step_count) for step in range(step_count)
    ]
    assert [i for i in range(1, step_count) if multipliers[i] != multipliers[i - 1]] == decay_steps
    assert multipliers[decay_steps[0]] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("recipe", "override"),
    [
        ("greyreid-cpu", "data.fakes=/nowhere"),
        ("greyreid", "ctgan.blocks=2"),
        ("greyreid", "options.weight=2"),
        ("color-sensitive", "model.fusion=concat"),
        ("ctgan", "loss.margin=0.5"),
        ("ctgan", "data.fakes=fakes"),
    ],
)
def test_changing_a_setting_that_the_method_ignores_is_an_error(recipe, override):
    with pytest.raises(UserError, match=f"does not use {override.split('=')[0]}"):
        load_recipe(recipe, [override])


@pytest.mark.parametrize("value", ["a\nb", "true", "[x", '"q"', "007", "\x1b[2J", [1, 2], None])
def test_formatted_override_is_printable_and_round_trips(value):
    (text,) = format_overrides({"key": value})
    assert text.isprintable() and parse_overrides([text]) == {"key": value}
