"""Runs several trainings in one launch, since starting the ranks takes longer than training.

The last argument is a JSON list of jobs. Each holds the keyword arguments of `train` and an
optional `stop_after`, or else `command`, the arguments of a command line.
"""

import gc
import json
import os
import signal
import sys

from greyreid.cluster import train
from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.training import process_group
from greyreid.cluster.training.step import TrainStep
from greyreid.core.runtime import ranks
from greyreid.launch.cli import main

# A distinct host ID per rank makes NCCL accept two ranks on one GPU.
os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
process_group._FILE_VISIBILITY_TIMEOUT_SECONDS = 1
original_step = TrainStep.run_phases
gc.set_threshold(50_000)  # as in tests/conftest.py

for job in json.loads(sys.argv[-1]):
    last_step = job.pop("stop_after", None)

    def step_with_signal(self, batch, step, last_step=last_step):
        if step + 1 == last_step and ranks.get_rank() == 1:  # rank 0 must stop too
            signal.raise_signal(signal.SIGUSR1)
        return original_step(self, batch, step)

    TrainStep.run_phases = step_with_signal
    if "command" in job:
        assert main(job["command"]) == 0
        continue
    try:
        train(**job | {"out": job["out"].format(rank=os.environ["RANK"])})
    except (Stopped, ValueError) as error:
        print(f"{job['out']}: {error}")
