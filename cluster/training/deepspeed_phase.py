"""One phase of a method on a DeepSpeed engine, with a state dict independent of the ZeRO stage."""

import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from greyreid.cluster.training.batchnorm import convert_to_global_batchnorm
from greyreid.cluster.training.compile import compile_backbones
from greyreid.cluster.training.cuda_graph import CudaGraphRunner
from greyreid.cluster.training.gradients import GradientReducer
from greyreid.cluster.training.schedule import PhaseSchedule
from greyreid.core.config.schema import Config
from greyreid.core.methods import Batch, Phase
from greyreid.core.methods.batches import get_compute_dtype
from greyreid.core.methods.method import select_losses
from greyreid.core.methods.optimizers import STATE_KEYS, build_optimizer
from greyreid.core.models.backbones.backbone import find_backbones
from greyreid.core.models.storage import find_state_dict_mismatch
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.scoped import (
    hide_module,
    override_environment,
    suppress_logs_below_error,
)

# On import, DeepSpeed binds its logger to stdout, warns if there is no GPU, and imports MLflow,
# which would start MLflow's telemetry.
with (
    redirect_stdout(sys.stderr),
    suppress_logs_below_error("DeepSpeed"),
    override_environment(),
    hide_module("mlflow"),
):
    import deepspeed
    from deepspeed import utils as deepspeed_utils

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
# Otherwise the first start on a CPU spends a minute compiling a shared-memory all-reduce.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

StateDict = dict[str, Tensor]


class _LossModule(nn.ModuleDict):
    """A phase as one module, since DeepSpeed expects a forward pass that returns the loss."""

    def __init__(self, phase: Phase) -> None:
        super().__init__(phase.modules)
        self.losses = phase.losses

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        # DeepSpeed's autocast is enabled only for its loss scaling. Backbones set their precision.
        with torch.autocast(batch.images.device.type, enabled=False):
            loss_dict = self.losses(batch)
        total_loss = torch.stack(select_losses(loss_dict)).sum()
        return total_loss, {name: value.detach() for name, value in loss_dict.items()}


class DeepSpeedPhase:
    """Trains one phase. To resume, pass the result of `gather_state` as `state`.

    Construct all of a method's phases, and then call `prepare_training` on each: phases may share
    weights, and `deepspeed.initialize` fails on weights that are already channels-last.
    """

    def __init__(
        self,
        phase: Phase,
        config: Config,
        device: torch.device,
        sync_batchnorm: bool,
        state: StateDict | None,
    ) -> None:
        self.name, self.schedule = phase.name, PhaseSchedule.from_phase(phase, config)
        self._config, self._device, self._sync_batchnorm = config, device, sync_batchnorm
        self._zero_stage = config.cluster.zero_stage
        self._state_keys = STATE_KEYS[self.schedule.optimizer.name]
        self._reducer: GradientReducer | None = None
        self._graph_runner: CudaGraphRunner | None = None
        self.check_loss: Callable[[Tensor], None] | None = None  # runs before the backward pass

        self._module = _LossModule(phase).to(device).train()
        if state is not None:
            weights = select_prefix(state, "weights")
            if tensor_name := find_state_dict_mismatch(self._module, weights):
                raise self._make_mismatch_error(tensor_name)
            self._module.load_state_dict(weights)
        if sync_batchnorm:
            convert_to_global_batchnorm(self._module)
        self.trainable = {n: p for n, p in self._module.named_parameters() if p.requires_grad}
        self._optimizer = build_optimizer(self._module, config, self.schedule.optimizer)
        deepspeed.init_distributed(verbose=False)
        with redirect_stdout(sys.stderr):
            self._engine, *_ = deepspeed.initialize(
                model=self._module, optimizer=self._optimizer, config=self._make_engine_config()
            )

    def prepare_training(self, step: int, state: StateDict | None, use_cuda_graph: bool) -> None:
        """Finish the set-up, so that the next step is `step`. `state` is the constructor's."""
        if self._zero_stage == 0:
            # ZeRO flattens the weights, so its stages get only channels-last inputs.
            self._module.to(memory_format=torch.channels_last)
            # DeepSpeed's all-reduce does not overlap with the backward pass.
            self._engine.enable_backward_allreduce = False
            if ranks.get_world_size() > 1:
                self._reducer = GradientReducer(self._module)
        elif self._zero_stage == 3:
            # Stage 3 gathers a module's weights when the module is called, and `body` never is.
            for backbone in find_backbones(self._module):
                for weight in backbone.body.parameters(recurse=False):
                    deepspeed.zero.register_external_parameter(backbone, weight)
        compile_backbones(self._module, self._config, self._device, self._sync_batchnorm)
        if use_cuda_graph:
            self._graph_runner = CudaGraphRunner()
            self._move_learning_rates_to_device()

        scaler_state = select_prefix(state or {}, "scaler")
        if scaler_state and (scaler := self._engine.torch_autocast_z0_gradscaler):
            scale, tracker = scaler_state["scale"].item(), scaler_state["growth_tracker"].item()
            scaler.load_state_dict(
                scaler.state_dict() | {"scale": scale, "_growth_tracker": tracker}
            )
        update_count = int(scaler_state.get("update_count", self.schedule.count_updates(step)))
        self._create_optimizer_state(update_count)
        if state:
            self._load_optimizer_state(state)

    def run_step(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Update the weights on `batch` at the learning rate of `step`, and return the losses."""
        multiplier = self.schedule.get_multiplier(step)
        if self._graph_runner:
            torch.mul(self._base_learning_rates, multiplier, out=self._learning_rates)
            return self._graph_runner.run_step(self._update_weights, batch)
        for group in self._optimizer.param_groups:
            group["lr"] = multiplier * group["initial_lr"]
        return self._update_weights(batch)

    def reset_graph(self) -> None:
        """Free the captured CUDA graph, if there is one."""
        if self._graph_runner:
            self._graph_runner.reset_graph()

    def gather_weights(self, module: nn.Module) -> StateDict:
        """Return the unsharded state dict of `module` on the CPU. All ranks must call this."""
        weights = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if self._zero_stage == 3 and isinstance(tensor, nn.Parameter):
                with deepspeed.zero.GatheredParameters([tensor]):
                    weights[name] = _copy_to_cpu(tensor)
            else:
                weights[name] = _copy_to_cpu(tensor)
        return weights

    def gather_state(self) -> StateDict:
        """Return the unsharded weights, optimiser and loss scale. All ranks must call this."""
        state = {f"weights/{name}": w for name, w in self.gather_weights(self._module).items()}
        for name, weight in self.trainable.items():
            for key in self._state_keys:
                if self._zero_stage:
                    unsharded = deepspeed_utils.safe_get_full_optimizer_state(weight, key)
                else:
                    unsharded = self._optimizer.state[weight][key]
                state[f"{key}/{name}"] = _copy_to_cpu(unsharded)
        if scaler := self._engine.torch_autocast_z0_gradscaler:
            state["scaler/scale"] = torch.tensor(scaler.get_scale())
            state["scaler/growth_tracker"] = torch.tensor(scaler.state_dict()["_growth_tracker"])
            # Updates that overflow are skipped, so this count does not follow from the step.
            update_counts = [entry["step"] for entry in self._optimizer.state.values()]
            state["scaler/update_count"] = _copy_to_cpu(torch.stack(update_counts).max())
        return state

    def _make_engine_config(self) -> dict[str, Any]:
        # In elements. DeepSpeed's default allocates 2 GB.
        bucket_size = 2**23 if self._device.type == "cpu" else 2**25
        uses_fp16 = get_compute_dtype(self._config, self._device) == torch.float16
        return {
            "train_micro_batch_size_per_gpu": self._config.batch.size // ranks.get_world_size(),
            "gradient_clipping": 0.0,  # DeepSpeed's default is 1; the papers do not clip
            "zero_optimization": {
                "stage": self._zero_stage,
                "reduce_bucket_size": bucket_size,
                "allgather_bucket_size": bucket_size,
                "parameter_alignment": self._zero_stage in (1, 2),  # compiled kernels assume it
            },
            "torch_autocast": {"enabled": uses_fp16, "dtype": "float16"},
            "zero_allow_untested_optimizer": True,
            "timers": {"throughput": {"enabled": False}},  # it synchronises the GPU at each step
        }

    def _update_weights(self, batch: Batch) -> dict[str, Tensor]:
        total_loss, loss_dict = self._engine(batch)
        if self.check_loss:
            self.check_loss(total_loss)
        if self._reducer:
            with self._reducer.average_gradients():
                self._engine.backward(total_loss)
        else:
            self._engine.backward(total_loss)
        self._engine.step()
        return loss_dict

    def _move_learning_rates_to_device(self) -> None:
        """Store learning rates in a tensor: CUDA graph capture would freeze a Python float."""
        groups = self._optimizer.param_groups
        base_learning_rates = [group["initial_lr"] for group in groups]
        self._base_learning_rates = torch.tensor(base_learning_rates, device=self._device)
        self._learning_rates = self._base_learning_rates.clone()
        for group, learning_rate in zip(groups, self._learning_rates, strict=True):
            group |= {"lr": learning_rate, "capturable": True}

    def _create_optimizer_state(self, update_count: int) -> None:
        """Allocate zeroed state, which the optimiser would otherwise create in its first step."""
        zero_optimizer = self._engine.optimizer
        if self._zero_stage == 3:
            tensors = zero_optimizer.fp32_partitioned_groups_flat
        else:
            tensors = [t for group in self._optimizer.param_groups for t in group["params"]]
        for tensor in tensors:
            entry = {key: torch.zeros_like(tensor) for key in self._state_keys}
            entry["step"] = torch.tensor(float(update_count), device=tensor.device)
            self._optimizer.state[tensor] = entry
        if self._zero_stage in (1, 2):
            zero_optimizer._lazy_init_hp_params_optimizer_state()

    def _load_optimizer_state(self, state: StateDict) -> None:
        for name, weight in self.trainable.items():
            for key in self._state_keys:
                if (unsharded := state.get(f"{key}/{name}")) is None:
                    raise self._make_mismatch_error(f"the optimiser state {key} of {name}")
                self._set_optimizer_state(weight, key, unsharded)

    def _set_optimizer_state(self, weight: Tensor, key: str, unsharded: Tensor) -> None:
        if self._zero_stage == 0:
            self._optimizer.state[weight][key].copy_(unsharded)
        elif self._zero_stage < 3:
            deepspeed_utils.safe_set_full_optimizer_state(weight, unsharded, key)
        else:  # `safe_set_full_optimizer_state` ignores the padding of the last shard
            padding = -unsharded.numel() % ranks.get_world_size()
            padded = nn.functional.pad(unsharded.flatten(), (0, padding))
            shard = padded.chunk(ranks.get_world_size())[ranks.get_rank()]
            deepspeed_utils.safe_set_local_optimizer_state(weight, shard, key)

    def _make_mismatch_error(self, location: str) -> UserError:
        return UserError(
            f"phase {self.name} does not match its checkpoint at {location}; "
            "revert the change to the method, or choose a new --out"
        )


def destroy_process_group() -> None:
    """Destroy the default process group, and clear DeepSpeed's cached references to it."""
    torch.distributed.destroy_process_group()
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None


def select_prefix(state: StateDict, prefix: str) -> StateDict:
    """Return the entries of `state` under `prefix/`, with that prefix removed."""
    prefix = f"{prefix}/"
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
