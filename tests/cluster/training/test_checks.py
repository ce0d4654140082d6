"""A custom method cannot leave a parameter untrained or an option unread without an error."""

import pytest
import torch
from torch import nn

from greyreid.cluster import train
from greyreid.core import UserError
from greyreid.core.methods import Phase
from tests.cluster.training.methods import Unlabelled
from tests.support import NO_TEST_SPLIT, TINY_AT_DEFAULTS, read_metric


class Scaled(Unlabelled):
    """Scales its loss by a tensor that `options.holder` puts in one of several attributes."""

    def __init__(self, config, train, device, fresh):
        super().__init__(config, train, device, fresh)
        self.unused = nn.Linear(1, 1)
        holder, scale = config.options["holder"], nn.Parameter(torch.ones(1, device=device))
        if holder == "tensor":
            scale = torch.ones(1, device=device, requires_grad=True)
        if holder == "list":
            self.network.scales = [scale]
        elif holder != "closure":
            self.scale = scale.requires_grad_(holder != "frozen")
        if holder == "phase":
            modules = {"network": self.network, "scale": nn.ParameterList([scale])}
            self.phases = [Phase("scaled", modules, self.losses)]
        self.get_scale = lambda: scale

    def losses(self, batch):
        if batch.step < self.config.options.get("start", 0):
            return super().losses(batch)
        return super().losses(batch) | {"scale": self.get_scale().sum()}


def get_late_weight(options):
    return options["late_weight"]


class Configurable(Unlabelled):
    def losses(self, batch):
        options = self.config.options
        weight = options.get("compactness", 1) * options.get("section", {}).get("weight", 1)
        if batch.step > 1:
            weight *= get_late_weight(options)
        if options.get("is_enabled"):
            weight *= options["conditional_weight"]
        return {name: weight * loss for name, loss in super().losses(batch).items()}


def train_method(method_class, data, run_directory, *overrides):
    settings = [*TINY_AT_DEFAULTS, f"method={__name__}:{method_class.__name__}", NO_TEST_SPLIT]
    settings += ["model.streams=[rgb]", "model.widths=[16]"]
    train("greyreid", data, run_directory, [*settings, *overrides])


@pytest.mark.parametrize(
    ("holder", "start", "expected_name"),
    [
        ("attribute", 0, "self.scale"),
        ("attribute", 2, "self.scale"),
        ("tensor", 0, "self.scale"),
        ("list", 0, "self.network.scales[0]"),
        ("closure", 0, "a parameter of shape [1]"),
    ],
)
def test_unlisted_parameter_is_named(synthetic_dataset, tmp_path, holder, start, expected_name):
    with pytest.raises(UserError, match="no phase trains") as error:
        train_method(
            Scaled,
            synthetic_dataset,
            tmp_path,
            f"options.holder={holder}",
            f"options.start={start}",
        )
    assert str(error.value).splitlines()[1:] == [f"  {expected_name}"]


@pytest.mark.parametrize(("holder", "is_trained"), [("phase", True), ("frozen", False)])
def test_listed_or_frozen_parameter_is_accepted(synthetic_dataset, tmp_path, holder, is_trained):
    train_method(Scaled, synthetic_dataset, tmp_path, f"options.holder={holder}")
    assert (read_metric(tmp_path, "scale")[-1] < 1) == is_trained


def test_misspelt_options_fail_and_the_corrected_command_runs(synthetic_dataset, tmp_path, caplog):
    settings = ["options.late_weight=2", "options.conditional_weight=3", "train.checkpoint_every=1"]
    typos = ["options.compactnes=0.5", "options.section.wieght=2"]
    with pytest.raises(UserError, match="in its first step") as error:
        train_method(Configurable, synthetic_dataset, tmp_path, *settings, *typos)
    first, second, _ = str(error.value).splitlines()
    assert "read options.compactnes " in first and "mean options.compactness?" in first
    assert "read options.section.wieght " in second and "mean options.section.weight?" in second
    assert read_metric(tmp_path) == []

    train_method(Configurable, synthetic_dataset, tmp_path, *settings, "options.compactness=0.5")
    assert read_metric(tmp_path) == [1, 2, 3, 4]
    assert "never read options.conditional_weight\n" in caplog.text
