"""The number of collectives in one step, on rank 0 of a fake process group of eight."""

import os

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from greyreid.cluster.training.deepspeed_phase import destroy_process_group
from greyreid.cluster.training.step import TrainStep
from greyreid.cluster.training.watchdog import Watchdog
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from greyreid.core.methods.greyreid.method import GreyReID
from greyreid.core.runtime.devices import select_device
from greyreid.core.runtime.scoped import override_environment

pytestmark = pytest.mark.slow


class CollectiveCounter(TorchDispatchMode):
    collective_count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "c10d":
            self.collective_count += 1
        return operation(*arguments, **options or {})


@pytest.fixture
def eight_ranks():
    with override_environment():
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        yield
        destroy_process_group()


@pytest.mark.parametrize(("sync_batchnorm", "expected_count"), [("false", 8), ("true", 8 + 212)])
def test_collective_count_of_the_published_model(
    synthetic_dataset, eight_ranks, sync_batchnorm, expected_count
):
    settings = ["data.size=[32,16]", "batch.identities=8", "batch.instances=2"]
    settings.append(f"cluster.sync_batchnorm={sync_batchnorm}")
    config, train_table = load_recipe("greyreid", settings), read_data(synthetic_dataset).train
    method = GreyReID(config, train_table, select_device(), fresh=False)
    train_step, (batch,) = TrainStep(method), load_batches(method, range(1))
    assert len(batch.images) == 2
    with CollectiveCounter() as counter:
        train_step.run_phases(batch, 0)
        Watchdog(timeout=60).poll_stop_async()
    assert counter.collective_count == expected_count
