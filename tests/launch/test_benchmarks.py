"""The benchmark suites run at their smallest size."""

import json
import sys
from importlib import import_module

import pytest

from benchmarks.__main__ import SUITES, TEST_PATHS_BY_SUITE
from tests.support import ROOT, run_process


def test_gpu_suites_name_existing_test_files():
    paths = [path for paths in TEST_PATHS_BY_SUITE.values() for path in paths]
    assert [path for path in paths if not (ROOT / "tests" / path).exists()] == []


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("suite", [name for name in SUITES if name != "cli"])
def test_suite_runs_and_agrees_with_its_baselines(synthetic_dataset, suite):
    assert list(import_module(f"benchmarks.{suite}").run_suite(synthetic_dataset, quick=True))


@pytest.mark.slow
def test_results_are_saved_as_json(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "cli", "--quick", "--json", "out.json"]
    run_process(command, tmp_path / "log")
    assert len(json.loads((tmp_path / "out.json").read_text())["suites"]["cli"]["cases"]) == 3
