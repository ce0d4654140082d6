"""Read a stored model's `config.json` without importing torch or running the model's code."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from greyreid.core.config.migrations import migrate_spec
from greyreid.core.config.schema import ImageDimension, Section
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, make_corrupt_file_error, read_versioned_json

# Format 2 added provenance, 3 imported and adapted models, and 4 provenance of format 2.
FORMAT = 4


@dataclass(frozen=True)
class StoredConfig:
    """A model directory and the contents of its `config.json`."""

    directory: Path
    config: dict[str, Any]

    @classmethod
    def from_directory(cls, model: StrPath) -> Self:
        """Read the config of `model`, which is a run directory or a model directory."""
        for directory in (Path(model, "model"), Path(model)):
            if os.path.isfile(path := directory / "config.json"):
                field_types = {"network": str, "size": list, "spec": dict, "fingerprint": str}
                return cls(directory, read_versioned_json(path, FORMAT, **field_types))
        if os.path.isfile(Path(model, "config.yaml")):
            raise UserError(f"the run {model} has not finished; repeat its train command first")
        raise UserError(f"{model} is not a model; pass a run directory or its model/ directory")

    @property
    def network(self) -> str:
        """A built-in network's name, or `package.module:Class`."""
        return self.config["network"]

    @property
    def fingerprint(self) -> str:
        """The digest of `serialized_architecture` followed by the weights file."""
        return self.config["fingerprint"]

    @property
    def serialized_architecture(self) -> bytes:
        """The fields of the config that the fingerprint covers, as stored and not migrated."""
        keys = ["network", "size", "spec"]
        if self.is_adapted:
            keys.append("adaptation")
        return json.dumps({key: self.config[key] for key in keys}).encode()

    @property
    def is_adapted(self) -> bool:
        """Whether a domain projection follows the network. `adaptation` is its file's digest."""
        return "adaptation" in self.config

    @property
    def size(self) -> tuple[int, int]:
        """The input (height, width) in pixels."""
        size_type = tuple[ImageDimension, ImageDimension]
        return self._validate_field("size", self.config["size"], size_type)

    def parse_spec[S: Section](self, spec_class: type[S]) -> S:
        """Return the stored `spec`, migrated and validated as a `spec_class`."""
        spec = migrate_spec(self.config["spec"], spec_class)
        return self._validate_field("spec", spec, spec_class)

    def _validate_field(self, key: str, value: Any, field_type: Any) -> Any:
        try:
            return TypeAdapter(field_type).validate_python(value)
        except ValidationError:
            raise make_corrupt_file_error(
                self.directory / "config.json", f"it has no valid `{key}`"
            ) from None
