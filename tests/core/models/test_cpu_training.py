import pytest
import timm
import torch

from greyreid.core.models.cpu_training import tune_for_cpu


@pytest.mark.parametrize("name", ["test_vit", "mobilenetv4_conv_small_035"])
def test_cpu_layers_preserve_output_and_state_dict_keys(name):
    network, images = timm.create_model(name).eval(), torch.randn(2, 3, 160, 160)
    expected, expected_keys = network(images), list(network.state_dict())
    tune_for_cpu(network)
    torch.testing.assert_close(network(images), expected)
    assert list(network.state_dict()) == expected_keys
