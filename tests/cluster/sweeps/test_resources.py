"""The Ray resources that a trial requests."""

import pytest
import yaml

from greyreid.cluster.sweeps.resources import get_trial_resources, list_node_resources
from tests.support import ROOT


def test_trial_fits_one_node():
    nodes = [{"CPU": 64}, {"CPU": 4, "GPU": 2}, {"CPU": 4, "GPU": 2}]
    assert get_trial_resources(nodes, None, None) == ({"cpu": 2, "gpu": 1}, 1)
    assert get_trial_resources(nodes, 2, None) == ({"cpu": 4, "gpu": 2}, 2)
    assert get_trial_resources(nodes, 0.25, None) == ({"cpu": 0.5, "gpu": 0.25}, 1)
    assert get_trial_resources([{"CPU": 2}, {"CPU": 2}], None, 4) == ({"cpu": 2, "gpu": 0}, 4)
    with pytest.raises(ValueError, match="2 on its largest node"):
        get_trial_resources(nodes, 4, None)
    with pytest.raises(ValueError, match="does not fit --workers 2"):
        get_trial_resources(nodes, 0.5, 2)


@pytest.mark.parametrize(
    ("labels", "cpu_count", "expected_gpus"),
    [({}, 0, 1), ({"ray.io/node-group": "headgroup"}, 4, 1), ({}, 4, 0)],
)
def test_trials_request_gpus_before_workers_have_joined(labels, cpu_count, expected_gpus):
    resources = {"CPU": cpu_count, "node:__internal_head__": 1}
    nodes = list_node_resources([{"Alive": True, "Labels": labels, "Resources": resources}])
    assert get_trial_resources(nodes, None, None) == ({"cpu": 1, "gpu": expected_gpus}, 1)
    assert get_trial_resources(nodes, 4, None) == ({"cpu": 4, "gpu": 4}, 4)
    assert get_trial_resources(nodes, 0, None) == ({"cpu": 1, "gpu": 0}, 1)
    with pytest.raises(ValueError, match="0 on its largest node"):
        get_trial_resources(nodes, 1, None, can_grow=False)


def test_kuberay_job_enables_token_authentication():
    job = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
