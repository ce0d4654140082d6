"""`Network` combines the backbones' class and patch tokens, or returns them separately."""

import pytest
import torch

from greyreid.core.config.schema import Architecture
from greyreid.core.models.network import Network

SIZE = (64, 32)


class MaxPoolNetwork(Network):
    """A custom network, written as in docs/extending.md."""

    def __init__(self, spec, size, pretrained=False):
        super().__init__(spec, size, pretrained)
        self.widths = {"maxima": self.channels}

    def describe(self, maps):
        return {"maxima": sum(maps).amax((2, 3))}


def build_network(**settings):
    return MaxPoolNetwork(Architecture(backbone="test_vit", **settings), SIZE).eval()


@pytest.mark.parametrize("shared_backbone", [False, True])
@pytest.mark.parametrize("class_token", [False, True])
def test_maps_are_patch_tokens_plus_any_class_token(shared_backbone, class_token):
    network = build_network(shared_backbone=shared_backbone, class_token=class_token)
    views = list(torch.randn(2, 3, 3, *SIZE))
    outputs, maps = network.extract_features(views), network.maps(views)
    assert len(outputs) == len(maps) == 2
    for stream, (output, feature_map) in enumerate(zip(outputs, maps, strict=True)):
        backbone = network.backbones[0 if shared_backbone else stream]
        torch.testing.assert_close(output, backbone(views[stream]))
        assert (output.class_token is not None) == class_token
        offset = output.class_token[..., None, None] if class_token else 0
        assert torch.equal(feature_map, output.feature_map + offset)


@pytest.mark.parametrize("class_token", [False, True])
@pytest.mark.slow
def test_backbone_compiles_without_a_graph_break(class_token):
    network = build_network(streams=["rgb"], class_token=class_token)
    views = [torch.randn(2, 3, *SIZE)]
    expected = network(views)
    network.backbones[0].compile(fullgraph=True, backend="eager")
    assert torch.equal(network(views), expected)
