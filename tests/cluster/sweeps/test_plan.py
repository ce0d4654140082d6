"""Validating a space, and printing a grid as `train` commands. Neither starts Ray."""

import shlex

import pytest

from greyreid.cluster.runs import records
from tests.cluster.sweeps.arguments import make_sweep_arguments


@pytest.mark.slow
def test_printed_grid_produces_the_papers_table(synthetic_dataset, tmp_path, cli, without_openvino):
    options = ["--print", "--seeds", "0,1", "train.steps=1", "data.size=[32,16]"]
    commands = cli(
        *make_sweep_arguments(synthetic_dataset, tmp_path, "table-4", *options)
    ).splitlines()
    assert len(commands) == 8
    for command in commands[:6]:
        cli(*shlex.split(command)[1:])

    table = cli("table", tmp_path, "--space", "table-4", "--data", synthetic_dataset, "--json")
    rows = {row["variant"]: row for row in table}
    first, second = (records.read_scores(path)["mAP"] for path in tmp_path.glob("trials/01-*"))
    assert rows["baseline grey"]["mAP"] == pytest.approx((first + second) / 2)
    assert rows["baseline grey"]["mAP_std"] == pytest.approx(abs(first - second) / 2**0.5)
    assert rows["baseline grey"]["paper"] == {"mAP": 0.57, "rank1": 0.787}
    assert rows["baseline grey + rgb"]["runs"] == rows["one part, joint"]["runs"] == 2
    assert rows["two parts"]["note"] == "not run"
    assert "57.0 / 78.7" in cli("table", tmp_path, "--space", "table-4")
    assert len(cli("table", *tmp_path.glob("trials/*"), "--json")) == 3


@pytest.mark.parametrize(
    ("space_text", "message"),
    [
        ("search: {loss.margn: {uniform: [0, 1]}}", "did you mean loss.margin"),
        ("search: {loss.margin: {uniform: [1, 0]}}", "lower bound first"),
        ("grid: {data.val_fraction: [0.1, 0.2]}", "share their validation set"),
        ("{variants: {a: {}}, scorings: {b: {of: [c]}}}", "unknown variant c"),
        ("loss.margin: [0.1, 0.2]", "A space looks like"),
    ],
)
def test_invalid_space_is_rejected(tmp_path, cli, space_text, message):
    (tmp_path / "space.yaml").write_text(space_text)
    arguments = make_sweep_arguments(tmp_path / "data", tmp_path / "sweep", tmp_path / "space.yaml")
    assert message in cli(*arguments, code=2)
