"""`RUN/checkpoints/step-N/`: unsharded named tensors, for any world size and ZeRO stage."""

import re
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from greyreid.core.methods.method import RoundState
from greyreid.core.models.storage import read_tensors
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import hash_file, make_corrupt_file_error, read_versioned_json
from greyreid.core.runtime.outputs import remove_partial_outputs, write_atomically, write_json

FORMAT = 2  # format 1 has no digest

_ROUND_PREFIX = ".round/"


@dataclass(frozen=True)
class Checkpoint:
    """The state that resumes a run.

    Attributes:
        step: The number of completed steps.
        tensors: Each phase's weights and optimiser state.
        round_state: The arrays that the method's `start_round` returned.
    """

    step: int
    tensors: dict[str, Tensor]
    round_state: RoundState


def list_checkpoint_steps(run_directory: Path) -> list[int]:
    """Return the steps of the checkpoints in `run_directory`, in ascending order."""
    paths = run_directory.glob("checkpoints/*")
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in paths)
    return sorted(int(match[1]) for match in matches if match)


def load_checkpoint(run_directory: Path, step: int) -> Checkpoint:
    """Load the checkpoint of `step` from `run_directory`, and verify its digest."""
    directory = _get_checkpoint_directory(run_directory, step)
    tensor_path = directory / "state.safetensors"
    try:
        metadata = read_versioned_json(directory / "state.json", FORMAT, step=int)
        has_digest = metadata["format"] > 1
        if metadata["step"] != step or (
            has_digest and metadata.get("digest") != hash_file(tensor_path)
        ):
            raise make_corrupt_file_error(
                tensor_path, "it does not match the step and the digest in state.json"
            )
        tensors = read_tensors(tensor_path)
    except UserError as error:
        raise UserError(f"{error}. To resume from an earlier step, delete {directory}") from None
    round_keys = [key for key in tensors if key.startswith(_ROUND_PREFIX)]
    round_state = {
        key.removeprefix(_ROUND_PREFIX): tensors.pop(key).numpy().copy() for key in round_keys
    }
    return Checkpoint(step, tensors, round_state)


def save_checkpoint(run_directory: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Write `checkpoint` to `run_directory` atomically, then delete all but the latest `keep`."""
    round_tensors = {
        _ROUND_PREFIX + name: torch.tensor(array).contiguous()
        for name, array in checkpoint.round_state.items()
    }
    try:
        with write_atomically(
            _get_checkpoint_directory(run_directory, checkpoint.step)
        ) as temporary:
            temporary.mkdir()
            tensor_path = temporary / "state.safetensors"
            safetensors.torch.save_file(checkpoint.tensors | round_tensors, tensor_path)
            write_json(
                temporary / "state.json",
                {"format": FORMAT, "step": checkpoint.step, "digest": hash_file(tensor_path)},
            )
    except (SafetensorError, UserError) as error:
        raise UserError(
            f"could not write the checkpoint of step {checkpoint.step} ({error}). Earlier "
            "checkpoints are intact; free disk space, and repeat the command"
        ) from None
    for step in list_checkpoint_steps(run_directory)[:-keep]:
        # Rename before deleting, so that SIGKILL cannot leave a partial `step-N` directory.
        directory = _get_checkpoint_directory(run_directory, step)
        with translate_file_errors("remove", directory):
            directory.rename(directory.with_name(f".partial-{step}"))
    remove_partial_outputs(run_directory / "checkpoints")


def _get_checkpoint_directory(run_directory: Path, step: int) -> Path:
    return run_directory / "checkpoints" / f"step-{step:08}"
