"""One training step: the phases of a method that are due, in order."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from greyreid.cluster.training.batchnorm import should_sync_batchnorm
from greyreid.cluster.training.checks import require_parameters_optimized
from greyreid.cluster.training.compile import can_use_cuda_graphs
from greyreid.cluster.training.deepspeed_phase import DeepSpeedPhase, StateDict, select_prefix
from greyreid.core.methods import Batch, Method
from greyreid.core.runtime import ranks

_CHECK_INTERVAL = 50  # steps between traversals of the autograd graph


class TrainStep:
    """Owns the phases of `method`. To resume at `first_step`, pass the `gather_state` result."""

    def __init__(self, method: Method, first_step: int = 0, state: StateDict | None = None) -> None:
        config, device = method.config, method.device
        self._method, self._first_step = method, first_step
        sync_batchnorm = should_sync_batchnorm(config, get_global_batch_size(method))
        is_replayable = vars(type(method)).get("replayable", False)  # ignores base classes
        use_cuda_graph = is_replayable and can_use_cuda_graphs(config, device)
        phase_states = [state and select_prefix(state, phase.name) for phase in method.phases]
        self._phases = [
            DeepSpeedPhase(phase, config, device, sync_batchnorm, phase_state)
            for phase, phase_state in zip(method.phases, phase_states, strict=True)
        ]
        for phase, phase_state in zip(self._phases, phase_states, strict=True):
            phase.prepare_training(first_step, phase_state, use_cuda_graph)

        optimized = {weight for phase in self._phases for weight in phase.trainable.values()}
        self._frozen_weights = {p: optimized - set(p.trainable.values()) for p in self._phases}
        self._check_loss = partial(require_parameters_optimized, method, optimized)

    def run_phases(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Run the phases due at `step`, counted from 0. Return their losses, on the device."""
        self.seed_step(step)
        if self._is_check_due(step):
            for phase in self._phases:
                phase.check_loss = self._check_loss
        loss_dict: dict[str, Tensor] = {}
        for phase in self._phases:
            if phase.schedule.is_due(step):
                loss_dict |= self._run_phase(phase, batch, step)
            if step + 1 == phase.schedule.steps.stop:
                phase.reset_graph()  # releases its activation memory to later phases
        return loss_dict

    def reset_graphs(self) -> None:
        for phase in self._phases:
            phase.reset_graph()

    def seed_step(self, step: int) -> None:
        """Seed torch from the run's seed and `step`, so that dropout is the same after resuming."""
        seed = int(np.random.SeedSequence([self._method.config.seed, step]).generate_state(1)[0])
        seed_device(seed, self._method.device)

    def gather_state(self) -> StateDict:
        """Return the state of all phases, prefixed by their names. All ranks must call this."""
        return {
            f"{phase.name}/{key}": tensor
            for phase in self._phases
            for key, tensor in phase.gather_state().items()
        }

    def gather_network_weights(self) -> StateDict:
        """Return the network's state dict, with rank 0's buffers. All ranks must call this."""
        network = self._method.network
        weights = self._phases[0].gather_weights(network)
        if ranks.get_world_size() > 1:  # unsynchronised BatchNorm statistics differ by rank
            for name, _ in network.named_buffers():
                if name in weights:
                    torch.distributed.broadcast(weights[name], src=0)
        return weights

    def _run_phase(self, phase: DeepSpeedPhase, batch: Batch, step: int) -> dict[str, Tensor]:
        for weight in self._frozen_weights[phase]:
            weight.requires_grad_(False)
        loss_dict = phase.run_step(batch, step)
        phase.check_loss = None
        for weight in self._frozen_weights[phase]:
            weight.requires_grad_(True)
        return loss_dict

    def _is_check_due(self, step: int) -> bool:
        """Return whether to check each phase's next loss. Later steps can add entries to it."""
        round_length = self._method.steps_per_round or _CHECK_INTERVAL
        is_boundary = step in (self._first_step, self._method.config.train.steps - 1)
        return is_boundary or step % round_length == 0 or step % _CHECK_INTERVAL == 0


def seed_device(seed: int, device: torch.device) -> None:
    """Seed the CPU generator and that of `device`. Other GPUs are not touched."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def get_global_batch_size(method: Method) -> int:
    return sum(identities * instances for identities, instances in method.batch_sizes.values())
