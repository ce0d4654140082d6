"""`table` and `trials.csv` name their runs, and give each setting a column."""

import csv
import json
import shutil

import pytest

from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.plan import Sweep
from greyreid.cluster.sweeps.space import SweepSpace
from greyreid.cluster.sweeps.summary import write_summary
from greyreid.cluster.sweeps.trial_records import TrialRecord
from greyreid.core.config.loading import load_recipe
from tests.support import ROOT


def write_run(directory, config, mean_ap):
    """Write the records of a finished run with the validation score `mean_ap`."""
    record = records.RunRecord(
        settings=config.to_flat_dict(), status="finished", inputs={"data": "0" * 32}
    )
    record.save(directory)
    records.append_metrics(directory, {"step": 1, "val/mAP": mean_ap, "val/rank1": 0.5})
    return directory


def test_table_names_runs_and_wraps_setting_columns(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    runs = [
        write_run(tmp_path / name, load_recipe(recipe, {"seed": seed}), 0.25)
        for name, recipe, seed in [
            ("paper-0", "greyreid", 0),
            ("paper-1", "greyreid", 1),
            ("small", "greyreid-cpu", 0),
        ]
    ]
    paper, small = cli("table", *runs, "--json")
    assert (paper["variant"], paper["run_names"]) == ("paper-0, paper-1", ["paper-0", "paper-1"])
    assert [row["settings"]["optimizer.name"] for row in (paper, small)] == ["sgd", "adamw"]
    assert "method" not in paper["settings"]

    text = cli("table", *runs)
    assert max(map(len, text.splitlines())) <= 100
    tables = [table.splitlines() for table in text.split("\n\n")]
    assert all(a.startswith("paper-0, paper-1") and b.startswith("small") for _, a, b in tables)
    assert set(paper["settings"]) <= {word for header, *_ in tables for word in header.split()}


def test_runs_with_one_name_are_distinguished_by_parent(tmp_path, cli):
    runs = [
        write_run(tmp_path / parent / "run", load_recipe("greyreid", {"optimizer.lr": lr}), 0.25)
        for parent, lr in [("a", 0.1), ("b", 0.2)]
    ]
    assert [row["variant"] for row in cli("table", *runs, "--json")] == ["a/run", "b/run"]


def test_table_reads_runs_of_earlier_formats(tmp_path, cli):
    runs = [
        shutil.copytree(ROOT / "tests/fixtures" / name / "site/first", tmp_path / name)
        for name in ("format-1", "format-2")
    ]
    rows = cli("table", *runs, "--json")
    assert [name for row in rows for name in row["run_names"]] == ["format-1", "format-2"]


@pytest.mark.parametrize("mode", ["grid", "search"])
def test_trials_csv_has_a_column_per_setting(tmp_path, mode):
    values = {"optimizer.lr": [0.012345, 0.5], "model.streams": [["rgb", "grey"]]}
    ranges = {key: {"choice": choices} for key, choices in values.items()}
    space = SweepSpace.model_validate({mode: values if mode == "grid" else ranges})
    sweep = Sweep.from_arguments("greyreid", ["data"], tmp_path, space)
    records.SweepRecord(settings=sweep.base_config.to_flat_dict(), space=space.model_dump()).save(
        tmp_path
    )
    for name, lr in zip(("first", "second"), values["optimizer.lr"], strict=True):
        settings = {"optimizer.lr": lr, "model.streams": ["rgb", "grey"]}
        TrialRecord(tmp_path, name).mark_started(settings)
        write_run(tmp_path / "trials" / name, sweep.build_trial_config(settings), 1 - lr)
    write_summary(sweep)
    with (tmp_path / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["run_names"], row["optimizer.lr"]) for row in rows] == [
        ("first", "0.012345"),
        ("second", "0.5"),
    ]
    assert json.loads(rows[0]["model.streams"]) == ["rgb", "grey"]
    assert load_recipe(tmp_path / "best.yaml").optimizer.lr == 0.012345
