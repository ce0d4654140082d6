"""Reads a stored model's provenance, or reconstructs it from the run directory for format 1."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from greyreid.core.config.model_config import StoredConfig
from greyreid.core.config.registry import get_builtin_config_class
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.run_table import read_table_provenance
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import read_json

_UNKNOWN_PROVENANCE = Provenance(is_complete=False)


def read_model_provenance(model: StoredConfig, visited_runs: tuple[Path, ...] = ()) -> Provenance:
    """Return the provenance of `model`. Runs in `visited_runs` are skipped, to break cycles."""
    if model.config["format"] > 1:
        stored = Provenance.from_json(
            model.config.get("provenance"), model.directory / "config.json"
        )
        # An adapted model that was exported and imported has its projection inside the graph.
        return stored if model.is_adapted else stored.merge_adaptation()
    model_directory = model.directory.resolve()
    if model_directory.name == "model" and model_directory.parent not in visited_runs:
        try:
            return reconstruct_run_provenance(model_directory.parent, visited_runs)
        except UserError:  # the model has been moved out of its run directory
            pass
    held_out = model.config.get("held_out")
    groups = held_out.values() if isinstance(held_out, dict) else ()
    names = frozenset(str(name) for group in groups if isinstance(group, list) for name in group)
    return replace(_UNKNOWN_PROVENANCE, held_out_names=(names,) if names else ())


def reconstruct_run_provenance(
    run_directory: Path, visited_runs: tuple[Path, ...] = ()
) -> Provenance:
    """Reconstruct the provenance of a format-1 run from its images and its input models.

    The result is incomplete if an input model is missing, or has changed since the run.
    """
    record: dict[str, Any] = read_json(run_directory / "run.json")
    settings, fingerprints = record.get("settings", {}), record.get("inputs", {})
    provenances = [read_table_provenance(run_directory)]
    for key in filter(settings.get, get_builtin_config_class(settings.get("method")).model_keys):
        inherited = _UNKNOWN_PROVENANCE
        with suppress(UserError):
            parent = StoredConfig.from_directory(settings[key])
            if parent.fingerprint == fingerprints.get(key):
                inherited = read_model_provenance(parent, (*visited_runs, run_directory))
        provenances.append(inherited.get_inheritable())
    return Provenance.union(provenances)
