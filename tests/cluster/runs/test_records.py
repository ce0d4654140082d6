"""`run.json`: its typed form, and the settings that a resumed run must keep."""

import json

import pytest

from greyreid.cluster.runs import records
from greyreid.core import UserError
from greyreid.core.config.loading import load_recipe
from greyreid.core.config.schema import Config
from greyreid.core.methods.color.settings import ColorSensitiveConfig
from tests.support import ROOT


def test_run_record_round_trips_with_its_key_order():
    contents = json.loads((ROOT / "tests/fixtures/format-2/site/tuned/run.json").read_text())
    record = records.RunRecord.from_json(contents)
    assert (record.status, record.ranks, record.metadata) == ("stopped", 1, {"rule": "file"})
    assert list(record.to_json().items()) == list(contents.items())


def test_sweep_record_loads_as_its_class(tmp_path):
    record = records.SweepRecord(
        settings=Config().to_flat_dict(), space={"grid": {}}, data="digest"
    )
    record.save(tmp_path)
    assert records.load_record(tmp_path) == record


@pytest.mark.parametrize(
    ("change", "message"),
    [({"inputs": None}, "no valid `inputs`"), ({"settings": {"seed": -1}}, "seed")],
)
def test_corrupt_record_is_rejected(tmp_path, change, message):
    contents = records.RunRecord(settings=Config().to_flat_dict(), inputs={}).to_json()
    (tmp_path / "run.json").write_text(json.dumps(contents | change))
    with pytest.raises(UserError, match=message):
        records.load_record(tmp_path)


def test_custom_subclass_cannot_resume_with_changed_builtin_settings(tmp_path):
    settings = load_recipe("color-sensitive").to_flat_dict() | {"method": "custom:Method"}
    records.RunRecord(settings=settings, inputs={}).save(tmp_path)
    stored, requested = (
        records.get_resume_invariants(values, ColorSensitiveConfig)
        for values in (records.load_record(tmp_path).settings, settings | {"color.dropout": 0.1})
    )
    assert records.list_differences(stored, requested) == ["color.dropout: was 0.5, is 0.1"]
