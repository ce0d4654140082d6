"""Stored settings keep their meaning when the schema changes."""

import shutil

import pytest
from pydantic import Field

from greyreid.cluster.runs import records
from greyreid.core import UserError
from greyreid.core.config import migrations, registry
from greyreid.core.config.loading import format_recipe, load_recipe
from greyreid.core.config.migrations import Migration, list_migrations, migrate_record_settings
from greyreid.core.config.model_config import StoredConfig
from greyreid.core.config.registry import MethodEntry, get_builtin_methods
from greyreid.core.config.schema import Architecture, AugmentConfig, Config
from tests.support import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"


class ChangedAugmentConfig(AugmentConfig):
    jitter: float = 0.2  # was 0
    blur: float = 0.1  # new


class ChangedConfig(Config):
    """A future release's schema."""

    augment: ChangedAugmentConfig = ChangedAugmentConfig()


FUTURE_MIGRATION = Migration(
    "9.0.0",
    added={"augment.blur": 0.0},
    changed_defaults={"augment.jitter": 0.2, "augment.blur": 0.1},
)


def find_unmigrated_keys():
    """Return the settings whose presence or default differs between schema and migrations."""
    recorded_defaults = {}
    for migration in list_migrations():
        assert not migration.added.keys() & recorded_defaults.keys(), "a setting is added once"
        recorded_defaults |= migration.added
        assert migration.changed_defaults.keys() <= recorded_defaults.keys()
        recorded_defaults |= migration.changed_defaults
    schemas = [entry.config_class().to_flat_dict() for entry in get_builtin_methods().values()]
    return {
        key
        for defaults in schemas
        for key, value in defaults.items()
        if key not in recorded_defaults or recorded_defaults[key] != value
    } | (recorded_defaults.keys() - {key for defaults in schemas for key in defaults})


@pytest.fixture
def changed_schema(monkeypatch):
    """Replace the settings class of `method=greyreid` with `ChangedConfig`."""
    methods = registry.get_builtin_methods()
    entry = MethodEntry(methods["greyreid"].class_path, ChangedConfig)
    monkeypatch.setitem(methods, "greyreid", entry)


def test_every_setting_and_default_is_recorded_in_a_migration():
    assert not find_unmigrated_keys(), "add a Migration; see core/config/migrations.py"


def test_new_setting_and_changed_default_are_detected(changed_schema):
    assert find_unmigrated_keys() == {"augment.jitter", "augment.blur"}


def test_changed_defaults_do_not_change_stored_runs(changed_schema, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, FUTURE_MIGRATION))
    augment = load_recipe("greyreid").augment
    assert (augment.jitter, augment.blur) == (0.2, 0.1)

    record_settings = records.load_record(FORMAT_1 / "run").settings
    recipe_settings = load_recipe(FORMAT_1 / "run/config.yaml").to_flat_dict()
    assert record_settings == recipe_settings
    assert (record_settings["augment.jitter"], record_settings["augment.blur"]) == (0, 0)


def test_changed_default_does_not_change_stored_models():
    class ChangedArchitecture(Architecture):
        head: str = Field(default="stripes")

    stored = StoredConfig.from_directory(FORMAT_1 / "streams")
    assert "head" not in stored.config["spec"]
    assert stored.parse_spec(ChangedArchitecture).head == "joint"


def test_partial_recipe_takes_the_current_defaults(tmp_path):
    (tmp_path / "recipe.yaml").write_text("method: ctgan\nctgan: {channels: 8}")
    assert load_recipe(tmp_path / "recipe.yaml").ctgan.translator == "dyer"


def test_resolved_recipe_under_another_method_takes_that_methods_defaults(tmp_path):
    (tmp_path / "recipe.yaml").write_text(format_recipe(load_recipe("greyreid")))
    assert load_recipe(tmp_path / "recipe.yaml", ["method=ctgan"]).ctgan.translator == "dyer"


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("blocks: 6", "blocks: 2", r"does not use ctgan\.blocks"),
        ("uri: null", "uri: http://user:password@127.0.0.1", "MLFLOW_TRACKING_URI"),
    ],
)
def test_invalid_edit_of_a_resolved_recipe_is_rejected(tmp_path, old_text, new_text, message):
    path = tmp_path / "recipe.yaml"
    shutil.copy(FORMAT_1 / "run/config.yaml", path)
    path.write_text(path.read_text().replace(old_text, new_text))
    with pytest.raises(UserError, match=message):
        load_recipe(path)


def test_branch_margins_survive_migration(tmp_path):
    config = load_recipe("greyreid", ["loss.margin=0.5", "loss.margin.grey=0.1"])
    assert migrate_record_settings(config.to_flat_dict()) == config.to_flat_dict()
    (tmp_path / "recipe.yaml").write_text(format_recipe(config))
    assert load_recipe(tmp_path / "recipe.yaml") == config


def test_tracking_settings_that_0_1_0_accepted_are_sanitized():
    stored = {"tracking.uri": "http://127.0.0.1/?token=secret", "tracking.experiment": ""}
    settings = migrate_record_settings(Config().to_flat_dict() | stored)
    assert settings["tracking.uri"] == "http://127.0.0.1/"
    assert settings["tracking.experiment"] == "greyreid"
