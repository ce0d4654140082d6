"""Reads and writes model directories.

One contains `config.json`, `model.safetensors` and, for an adapted model, `adaptation.safetensors`.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from greyreid.core.config.model_config import FORMAT, StoredConfig
from greyreid.core.config.registry import find_class, get_builtin_networks, get_network_name
from greyreid.core.data.provenance import Provenance
from greyreid.core.models.adapted import AdaptedEmbedder, DomainProjection
from greyreid.core.models.network import Embedder, SerializableModule
from greyreid.core.models.provenance import read_model_provenance
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import hash_file, make_corrupt_file_error, open_input
from greyreid.core.runtime.outputs import write_atomically, write_json

StateDict = dict[str, Tensor]

_WEIGHTS_FILE = "model.safetensors"
_PROJECTION_FILE = "adaptation.safetensors"


class StoredModel(StoredConfig):
    """A model directory. Its weights are read and verified on demand."""

    def load_weights(self) -> StateDict:
        """Return the network's state dict, after checking it against the fingerprint."""
        path = self.directory / _WEIGHTS_FILE
        if hash_file(path, self.serialized_architecture) != self.fingerprint:
            raise make_corrupt_file_error(path, "it does not match config.json and its fingerprint")
        return read_tensors(path)

    def load_provenance(self) -> Provenance:
        """Return the record of the images that the model was trained on."""
        return read_model_provenance(self)

    def load_embedder(self, trust_code: bool = False) -> Embedder:
        """Return the Re-ID model with any site projection, frozen and in eval mode.

        `trust_code` allows importing a custom network class.
        """
        base = self.load_network(Embedder, trust_code)
        if not self.is_adapted:
            return base
        path = self.directory / _PROJECTION_FILE
        if hash_file(path) != self.config["adaptation"]:
            raise make_corrupt_file_error(path, "it does not match its digest in config.json")
        return AdaptedEmbedder(base, DomainProjection(**read_tensors(path))).eval()

    def load_network[M: SerializableModule](
        self, expected_class: type[M], trust_code: bool = False
    ) -> M:
        """Return the network without any site projection, frozen and in eval mode.

        Raises:
            UserError: If the network is not an `expected_class`, its class is custom and
                `trust_code` is false, or the weights do not match the class.
        """
        if self.network not in get_builtin_networks() and not trust_code:
            raise UserError(
                f"{self.directory} names the class {self.network}, and loading it would run that "
                "code. If you trust it, add --trust-code, or in Python trust_code=True"
            )
        weights = self.load_weights()
        network_class = find_class(self.network, get_builtin_networks(), SerializableModule)
        if not issubclass(network_class, expected_class):
            raise UserError(
                f"{self.directory} is {network_class.description}; "
                f"expected {expected_class.description}"
            )
        network = _build_frozen(network_class, self.parse_spec(network_class.spec_class), self.size)
        if key := find_state_dict_mismatch(network, weights):
            raise UserError(
                f"{self.directory}: the stored weights do not match the class {self.network} "
                f"at the tensor {key}; restore the version of the class that trained the model"
            )
        network.load_state_dict(weights)
        return network


def make_frozen_copy[M: SerializableModule](network: M, weights: StateDict) -> M:
    """Rebuild `network` with `weights`, frozen and free of training's wrappers and sharding."""
    copy = _build_frozen(type(network), network.spec, network.size)
    copy.load_state_dict(weights)
    return copy


def find_state_dict_mismatch(network: torch.nn.Module, weights: StateDict) -> str | None:
    """Return the first key that is missing, unexpected or of a different shape, or else None."""
    expected = network.state_dict()
    if unmatched_keys := expected.keys() ^ weights.keys():
        return min(unmatched_keys)
    return next((key for key in expected if expected[key].shape != weights[key].shape), None)


def save_model(
    directory: Path,
    network: SerializableModule,
    weights: StateDict,
    provenance: Provenance,
    projection: DomainProjection | None = None,
) -> None:
    """Write a model directory atomically.

    Args:
        directory: The directory to create or replace.
        network: The network whose class, `spec` and `size` are recorded.
        weights: Its complete state dict, gathered from all ranks.
        provenance: The record of the images that it was trained on.
        projection: The site projection of an adapted model.
    """
    spec = network.spec.model_dump(mode="json")
    config = {"network": get_network_name(type(network)), "size": network.size, "spec": spec}
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        if projection is not None:
            projection_path = temporary_directory / _PROJECTION_FILE
            projection_path.write_bytes(safetensors.torch.save(projection.state_dict()))
            config["adaptation"] = hash_file(projection_path)
        weights_path = temporary_directory / _WEIGHTS_FILE
        weights_path.write_bytes(safetensors.torch.save(weights))
        fingerprint = hash_file(
            weights_path, StoredConfig(directory, config).serialized_architecture
        )
        metadata = {"fingerprint": fingerprint, "provenance": provenance.to_json()}
        write_json(temporary_directory / "config.json", {"format": FORMAT} | config | metadata)


def read_tensors(path: Path) -> StateDict:
    """Read the safetensors file at `path`. Raises `UserError` if it is missing or corrupt."""
    try:
        with open_input(path):
            return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise make_corrupt_file_error(path, str(error)) from None


def _build_frozen(network_class: Any, spec: Any, size: tuple[int, int]) -> Any:
    # Weight initialisation must not advance the caller's random state.
    with torch.random.fork_rng(devices=[]):
        return network_class(spec, size).eval().requires_grad_(False)
